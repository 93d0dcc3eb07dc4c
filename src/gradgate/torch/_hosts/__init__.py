"""How to run backward and how to step under Accelerate, Fabric and Lightning."""
