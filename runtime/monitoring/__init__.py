"""See inside a model. Taps defeat fusion, so they go on a second session, never on the first."""
