"""Tool calls as text: the formats that models write them in, and what a chat template uses."""
