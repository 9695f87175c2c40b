description: Tune a tagger
target:
  service: sing
  name: somewhere
environment:
  image: team/tagger:1
  setup:
    - export STAGE=ready
storage:
  corpus:
    storage_account_name: account
    container_name: texts
    mount_dir: /mnt/corpus
code:
  local_dir: $CONFIG_DIR
search:
  job_template:
    name: tag_{rate}_{width:d}
    sku: 2xG4-V100
    process_count_per_node: 1
    command:
      - python tag.py --rate {rate}
        --width {width} --data /mnt/corpus --out $$AMLT_OUTPUT_DIR
    submit_args:
      env:
        LEVEL: 2
  type: grid
  max_trials: 10
  params:
    - name: rate
      spec: discrete
      values: [1e-3, 0.5]
    - name: width
      values: "[2**n for n in range(4, 6)]"
