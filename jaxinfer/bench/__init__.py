"""`jaxinfer bench`: speed, beside what the machine allows."""
