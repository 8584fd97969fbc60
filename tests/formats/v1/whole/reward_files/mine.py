def letters(completions, **kwargs):
    return [sum(c.isalpha() for c in completion[0]["content"]) / 10 for completion in completions]


def calls(completions, state):
    state["calls"] = state.get("calls", 0) + 1
    return [state["calls"]] * len(completions)
