"""What `import runyard` gives a script or a notebook."""
