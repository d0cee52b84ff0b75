project = "hipblocks"
extensions = ["myst_parser"]
