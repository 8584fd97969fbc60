"""The messages of an episode with tools, as TRL's loop writes them."""


def says(text, **more):
    return {"role": "assistant", "content": text, **more}


def calls(arguments, text="", name="lookup", **more):
    return says(text, tool_calls=[{"type": "function", "function": {"name": name, "arguments": arguments}}], **more)


def result(text, name="lookup"):
    return {"role": "tool", "name": name, "content": text}


def asks(text):
    return {"role": "user", "content": text}


LOOKUP = [calls({"name": "Anna"}, "Let me see."), result("214"), says("Room 214.")]
