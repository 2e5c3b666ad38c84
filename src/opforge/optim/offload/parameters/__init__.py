"""`offload_parameters`: keep a model's weights on the host, and copy each block to the GPU when it is used."""
