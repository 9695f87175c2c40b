version: v2
description: Count, then add up
tasks:
  - name: count
    image:
      docker: python:3.11
    command: [python, count.py, --rate, 3e-4]
    envVars:
      - name: VERBOSE
        value: true
    datasets:
      - mountPath: /input
        source:
          beaker: team/books
    result:
      path: /output
    resources:
      gpuCount: 1
      memory: 2GiB
  - name: add
    image:
      docker: python:3.11
    command:
      - python
      - add.py
    datasets:
      - mountPath: /counts
        source:
          result: count
    context:
      priority: low
