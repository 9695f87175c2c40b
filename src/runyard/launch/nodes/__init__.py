"""How the nodes of one run find each other and talk."""
