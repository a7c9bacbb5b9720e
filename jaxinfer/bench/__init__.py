"""`jaxinfer bench`: measures throughput and latency, and compares them with the roofline."""
