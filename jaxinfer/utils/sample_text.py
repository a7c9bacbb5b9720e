"""Long English prose that needs no download, for probes and calibration."""


def python_manual() -> str:
    from pydoc_data.topics import topics

    return "\n".join(topics.values())
