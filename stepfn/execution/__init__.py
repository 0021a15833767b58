"""How the work of a step is done: passes, sums and updates, in each of the ways to run one."""
