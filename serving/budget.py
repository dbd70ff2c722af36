"""Share out the memory that requests and replies may take at one time."""

from symserve.errors import OverloadError

#: Anything this small is never refused for memory. The limit on connections bounds it instead.
UNCOUNTED_BYTES = 16 << 10


class Budget:
    """A model may hold only as much as it leaves free, so there is always room for another."""

    def __init__(self, limit: int) -> None:
        self.limit, self.used = limit, 0
        self._by_model: dict[str, int] = {}
        self._claims: dict[object, tuple[str, int]] = {}

    def hold(self, holder: object, model: str, size: int, *, admitted: bool) -> None:
        """Make `holder`'s claim this large. If there is no room, it loses what it had.

        Work that has been `admitted` may take three times what it leaves free, since refusing it
        wastes more. A model's only request always goes on, and counts as half the limit at most.
        """
        before = self.release(holder)
        if size <= UNCOUNTED_BYTES:
            return
        size, others = min(size, self.limit // 2), self._by_model.get(model, 0)
        left = self.limit - self.used - size
        fits = others + size <= left * (3 if admitted else 1) if others else admitted or left >= 0
        if not fits and size > before:
            raise OverloadError("the server holds too many bytes for other requests just now")
        self._claims[holder] = model, size
        self._by_model[model] = others + size
        self.used += size

    def release(self, holder: object) -> int:
        model, size = self._claims.pop(holder, ("", 0))
        if size:
            self.used -= size
            self._by_model[model] -= size
            if not self._by_model[model]:
                del self._by_model[model]
        return size
