import os

from inference import answer, decode, encode

# Or else it would parse JSON itself, with the slower standard library.
os.environ["MMS_DECODE_INPUT_REQUEST"] = "false"


def handle(batch, context):
    if batch is None:  # the call that loads the model
        return None
    return [encode(*result) for result in answer([decode(each["body"]) for each in batch])]
