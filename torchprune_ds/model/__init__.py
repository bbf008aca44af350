"""Any model seen as the plain one: choosing its tensors, attaching masks and removing them."""
