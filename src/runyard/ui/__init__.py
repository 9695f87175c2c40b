"""Looking at runs: the web page, plots and reports. All of it only reads the run folders."""
