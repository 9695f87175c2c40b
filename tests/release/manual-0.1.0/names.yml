# Each command's options, and each setting with its default, as runyard 0.1.0 listed them.
options:
  run: --sweep --max-trials --recipe --config --mount --on --again --in-place --detach -d --json
  plan: --sweep --max-trials --recipe --config --mount --on --as-yaml --json
  resume: --max-trials --sweep --code --force --on --detach -d --json
  fork: --at --sweep --code --on --detach -d --json
  settings: --schema --markdown
  ls: --status --tag --name --where --filter --sort --reverse -r --limit -n --column -c --watch -w --sweeps --csv
    --json
  show: --json
  logs: --follow -f --lines -n --rank -r
  metrics: --csv --json
  diff: --full --json
  why: --json
  table: --status --tag --name --where --filter --metric -m --by --format --csv --latex --digits --json
  plot: --metric -m --x -x --smooth --log --seeds --output -o
  report: --metric -m --x -x --smooth --log --seeds --output -o --title
  ui: --port
  sample: --seed --prompt --length --count --temperature --top-k --top-p --at --json -h --help
  eval: --at --stride --json
  export: --at
  wait: --timeout --json
  tag: --remove
  note: --clear
  rm: --yes -y --force -f
  gc: --dry-run -n --all-checkpoints --json
  pack: --output -o --with-data
  track: --to
  data convert: --tokenizer --field --encoding --no-separator --force
  data inspect: --field --encoding --vocab-size --json
  data shapes: --count --size --seed --all-pairs
  doctor: --on --json
sample options:
  gpt2: --seed --prompt --length --count --temperature --top-k --top-p
  optimus: --seed --prompt --length --count --temperature --top-k --top-p --input --to --steps --minus --plus --degree
    --encode --out
  umt: --seed --from --to --prompt --input --beam-size --length-penalty --length --temperature
  dalle: --seed --out --prompt --input --count --temperature --top-k --threshold --top-p --image --keep
  image_tokenizer: --seed --out --image
  vilbert: --seed --image --prompt --count
job keys:
  name: null
  description: ''
  recipe: null
  command: null
  directory: null
  config: {}
  sweep.method: grid
  sweep.parameters: null
  sweep.metric: null
  sweep.goal: minimize
  sweep.target: null
  sweep.max_trials: null
  sweep.keep: sample
  sweep.parallel: null
  sweep.early_stop: null
  sweep.early_stop.min_step: 1
  sweep.early_stop.max_step: null
  sweep.early_stop.factor: 3
  sweep.early_stop.unit: step
  sweep.early_stop.method: asha
  sweep.seed: 0
  resources.nodes: 1
  resources.gpus: null
  resources.cpus: null
  resources.processes: null
  resources.memory: null
  resources.time: null
  resources.launcher: null
  env: {}
  mounts: {}
  image: null
  needs: []
  retries: 0
  resume: null
  resume.args: []
  resume.command: null
  hang_timeout: null
  metrics: []
  tags: []
  track: []
every recipe:
  train.steps: null
  train.epochs: null
  train.batch_size: 32
  train.micro_batch_size: null
  train.activation_checkpointing: false
  train.seed: 0
  train.precision: auto
  train.loss_scale: dynamic
  train.weight_rounding: null
  train.device: auto
  train.compile: auto
  train.log_every: 10
  train.previews: true
  train.checkpoint_every: null
  train.checkpoint_minutes: 15.0
  train.keep_checkpoints: 2
  train.init_from: null
  train.restore: weights
  train.count_from_restored: false
  train.model_dir: null
  optim.warmup_steps: 0
  optim.first_update: 0
  optim.schedule_steps: null
  optim.final_lr_fraction: 0.0
  optim.weight_decay: 0.0
  optim.beta1: null
  optim.epsilon_style: pytorch
  optim.decay_type: pow
  optim.decay_exponent: 0.8
  optim.decay_vectors: false
  optim.momentum: null
  optim.first_moment: fp32
  data.train: null
  data.valid: null
  data.test: null
  data.valid_fraction: 0.1
  data.encoding: utf-8
  parallel.data: null
  parallel.shard: false
  parallel.stages: null
recipes:
  gpt2:
    train.eval_every: auto
    optim.name: adamw
    optim.lr: 0.0003
    optim.schedule: constant
    optim.clip: 1.0
    optim.beta2: 0.999
    optim.epsilon: 1.0e-08
    data.tokenizer: null
    data.vocab_size: null
    data.field: text
    data.max_held_back_tokens: 250000
    model.layers: null
    model.width: null
    model.heads: null
    model.context: null
    model.positions: null
    model.norm: null
    model.qk_norm: null
    model.activation: null
    model.token_shift: null
    model.bias: null
    model.tie_embeddings: null
    model.vocab_size: null
    model.dropout: 0.0
    model.embedding_dropout: null
    model.attention_dropout: null
    model.residual_dropout: null
    model.freeze_embeddings: false
    model.scale_by_in: null
    model.scale_by_depth: null
    eval.stride: null
  optimus:
    train.eval_every: null
    optim.name: adamw
    optim.lr: 5.0e-05
    optim.schedule: linear
    optim.clip: 1.0
    optim.beta2: 0.999
    optim.epsilon: 1.0e-08
    data.max_words: 100
    data.labelled: false
    data.shuffle: true
    data.vocab_size: 4096
    data.max_held_back_sentences: 2000
    model.encoder: null
    model.decoder: null
    model.layers: null
    model.width: null
    model.heads: null
    model.dropout: 0.1
    model.latent_size: 32
    model.latent_as_memory: true
    model.latent_as_embedding: true
    model.beta: 1.0
    model.dim_target_kl: 0.5
    model.ratio_zero: 0.25
    model.ratio_increase: 0.25
    model.cycles: 1
    model.length_weighted_loss: false
    model.deterministic_connect: false
    eval.draws: 100
  umt:
    train.eval_every: auto
    train.epoch_size: null
    train.metric: null
    train.patience: null
    optim.name: adamw
    optim.lr: 0.0003
    optim.schedule: constant
    optim.clip: 1.0
    optim.beta2: 0.999
    optim.epsilon: 1.0e-08
    optim.encoder: null
    optim.decoder: null
    optim.decoder_lr_multiple: 1.0
    data.langs:
    - en
    - fr
    data.mono: {}
    data.parallel: {}
    data.back: {}
    data.max_mono: null
    data.max_parallel: null
    data.max_back: null
    data.max_length: 175
    data.check_alignment: true
    data.group_by_length: true
    data.tokenizer: auto
    data.merges: 60000
    data.lowercase: false
    data.min_count: 1
    data.max_vocab: null
    model.layers: 4
    model.decoder_layers: null
    model.private_encoder_layers: 0
    model.private_decoder_layers: 0
    model.width: 512
    model.heads: 8
    model.decoder_heads: null
    model.mlp_width: null
    model.pre_norm: false
    model.decoder_pre_norm: null
    model.final_norm: false
    model.share_embeddings: true
    model.share_output: true
    model.tie_encoder_decoder: false
    model.tie_output: false
    model.language_vectors: false
    model.frequency_bias: false
    model.dropout: 0.0
    model.attention_dropout: 0.0
    model.activation_dropout: 0.0
    model.label_smoothing: 0.0
    embeddings.method: null
    embeddings.files: []
    embeddings.output: true
    embeddings.lr_multiple: 1.0
    embeddings.freeze_encoder: false
    embeddings.freeze_decoder: false
    objectives.parallel.directions: null
    objectives.parallel.weight: null
    objectives.back.directions: null
    objectives.back.weight: null
    objectives.denoise.directions: null
    objectives.denoise.weight: null
    objectives.denoise.shuffle: 3.0
    objectives.denoise.dropout: 0.1
    objectives.denoise.blank: 0.2
    objectives.pivot.directions: null
    objectives.pivot.weight: null
    objectives.pivot.autoencoding_weight: null
    objectives.pivot.temperature: null
    objectives.pivot.update_encoder: true
    objectives.pivot.update_decoder: true
    objectives.pivot.word_by_word_steps: 0
    decode.beam_size: 1
    decode.length_penalty: 1.0
    decode.unknown: true
    decode.round_trips: true
  dalle:
    train.eval_every: auto
    optim.name: adam
    optim.lr: 0.0003
    optim.schedule: constant
    optim.clip: null
    optim.beta2: 0.999
    optim.epsilon: 1.0e-06
    optim.plateau: false
    optim.plateau_patience: 10
    optim.plateau_cooldown: 10
    optim.plateau_floor: 1.0e-06
    data.shapes: null
    data.image_size: 256
    data.skip_bad_images: false
    data.max_held_back_images: 500
    data.tokenizer: null
    data.vocab_size: 8192
    data.truncate_captions: true
    model.layers: 16
    model.width: 512
    model.heads: 16
    model.head_size: 64
    model.attention:
    - full
    model.text_length: 80
    model.sandwich_norm: false
    model.image_loss_weight: 7.0
    model.dropout: 0.0
    model.attention_dropout: null
    model.mlp_dropout: null
    image_tokenizer.patch: 16
    image_tokenizer.codes: 1024
    image_tokenizer.width: 128
    image_tokenizer.layers: 2
    image_tokenizer.source: null
    image_tokenizer.steps: 2000
    eval.prompts: 500
    eval.temperature: 1.0
    eval.top_k: null
    eval.top_p: 1.0
  image_tokenizer:
    train.eval_every: auto
    optim.name: muon
    optim.lr: 0.004
    optim.schedule: trapezoid
    optim.clip: 1.0
    optim.beta2: 0.99
    optim.epsilon: 1.0e-08
    data.shapes: null
    data.image_size: 256
    data.skip_bad_images: false
    data.max_held_back_images: 500
    data.captioned: false
    data.max_images: 10000
    data.max_epochs: 200
    data.crop: 8
    model.patch: 16
    model.codes: 1024
    model.width: 128
    model.layers: 2
  vilbert:
    train.eval_every: auto
    train.patience: null
    optim.name: adamw
    optim.lr: 0.0003
    optim.schedule: constant
    optim.clip: 1.0
    optim.beta2: 0.999
    optim.epsilon: 1.0e-08
    optim.groups: []
    data.images: null
    data.features: null
    data.regions: detector
    data.vision_model: null
    data.image_size: null
    data.patch_size: 16
    data.max_regions: 100
    data.min_score: 0.05
    data.answers: null
    data.answers_optional: false
    data.min_answer_count: null
    data.all_answers: true
    data.skip_unanswerable: true
    data.max_questions: null
    data.shuffle: true
    data.shapes: null
    data.vocab_size: 8192
    model.text: bert-base-uncased
    model.layers: null
    model.width: null
    model.heads: null
    model.dropout: 0.1
    model.text_layers: null
    model.text_width: null
    model.text_heads: null
    model.image_layers: null
    model.image_width: null
    model.image_heads: null
    model.image_mlp_width: null
    model.image_dropout: null
    model.image_attention_dropout: null
    model.coattention_width: null
    model.coattention_heads: null
    model.text_coattention: null
    model.image_coattention: null
    model.frozen_text_layers: 0
    model.frozen_image_layers: 0
    model.pooled_width: null
    model.pooled_dropout: null
    model.fusion: mul
    eval.metric: accuracy
    eval.results: null
    eval.shuffle_images: false
