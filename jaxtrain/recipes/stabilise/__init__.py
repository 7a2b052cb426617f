"""Online video stabilisation with StabNet."""
