"""What `opgen bench` measures of any op: its kernels' instructions and traffic, and on a GPU their time."""
