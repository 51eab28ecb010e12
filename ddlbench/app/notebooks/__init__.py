"""How a notebook finds its study and its folder. ddlbench/notebook.py has the public names."""
