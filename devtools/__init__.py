"""What `./dev` is made of. It needs nothing but Python."""
