"""`Op.specialize`: signatures, and what can be read and measured at one."""
