"""What `jaxinfer.nnx.Decoder` needs beyond the model: logprobs, trainable adapters and saving."""
