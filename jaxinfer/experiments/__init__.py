"""`jaxinfer run`: an experiment from a config file to a run folder."""
