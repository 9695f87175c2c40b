"""Looking at runs: the web page, plots and reports. All of it only reads the run folders.

It is a Flask app under waitress. `static/` holds plain JavaScript modules and CSS with no build step:
`pages/` has one module for each address, `parts/` what pages and reports share, and `lib/` the rest.
`assets.py` joins the modules, and knows only named exports. Charts are plain SVG, since Plotly takes longer
to start than the server takes to read a million points. Build elements with `h` from `lib/dom.js`, never from
markup, so that users' text stays text.
"""
