"""The names that each original program's parser takes."""

# ChunyuanLI/Optimus f3190fe: run_lm_vae_training.py
OPTIMUS = """
    train_data_file checkpoint_dir output_dir dataset eval_data_file ExpName save_bert_gpt_init
    length_weighted_loss encoder_model_type encoder_model_name_or_path encoder_config_name
    encoder_tokenizer_name decoder_model_type decoder_model_name_or_path decoder_config_name
    decoder_tokenizer_name latent_size use_deterministic_connect use_pretrained_model latent_as_gpt_memory
    latent_as_gpt_emb mlm mlm_probability beta cache_dir max_seq_length block_size do_train do_eval
    do_eval_rec evaluate_during_training do_lower_case ratio_increase ratio_zero fb_mode dim_target_kl
    per_gpu_train_batch_size per_gpu_eval_batch_size gradient_accumulation_steps learning_rate weight_decay
    adam_epsilon max_grad_norm num_train_epochs max_steps warmup_steps use_philly use_pretrained_vae
    use_random_weight logging_steps save_steps eval_all_checkpoints no_cuda overwrite_output_dir
    overwrite_cache seed gloabl_step_eval fp16 fp16_opt_level local_rank server_ip server_port
""".split()

# facebookresearch/UnsupervisedMT: NMT/main.py
UMT = """
    exp_name exp_id dump_path save_periodic seed emb_dim n_enc_layers n_dec_layers hidden_dim lstm_proj
    dropout label-smoothing attention enc_dim proj_mode init_encoded transformer transformer_ffn_emb_dim
    attention_dropout relu_dropout encoder_attention_heads decoder_attention_heads encoder_normalize_before
    decoder_normalize_before input_feeding share_att_proj share_lang_emb share_encdec_emb share_decpro_emb
    share_output_emb share_lstm_proj share_enc share_dec word_shuffle word_dropout word_blank dis_layers
    dis_hidden_dim dis_dropout dis_clip dis_smooth dis_input_proj langs vocab vocab_min_count mono_dataset
    para_dataset back_dataset n_mono n_para n_back max_len max_vocab n_dis mono_directions para_directions
    pivo_directions back_directions otf_sample otf_backprop_temperature otf_sync_params_every
    otf_num_processes otf_update_enc otf_update_dec lm_before lm_after lm_share_enc lm_share_dec
    lm_share_emb lm_share_proj batch_size group_by_size lambda_xe_mono lambda_xe_para lambda_xe_back
    lambda_xe_otfd lambda_xe_otfa lambda_dis lambda_lm enc_optimizer dec_optimizer dis_optimizer
    clip_grad_norm epoch_size max_epoch stopping_criterion pretrained_emb pretrained_out reload_model
    reload_enc reload_dec reload_dis freeze_enc_emb freeze_dec_emb eval_only beam_size length_penalty
""".split()

# shawwn/ml-notes: train_flags.py, and the keys of its params files and of the code that reads them
GPT2 = """
    use_tpu tpu master tpu_job_name gcp_project tpu_zone data_dir model_dir restore_dir
    restore_trainable_variables params dataset export_dataset resnet_depth mode train_steps train_batch_size
    eval_batch_size num_train_images num_eval_images num_label_classes steps_per_eval eval_timeout
    skip_host_call iterations_per_loop num_parallel_calls num_prefetch_threads prefetch_depth_auto_tune
    num_cores bigtable_project bigtable_instance bigtable_table bigtable_train_prefix bigtable_eval_prefix
    bigtable_column_family bigtable_column_qualifier data_format transpose_input export_dir precision
    base_learning_rate momentum weight_decay label_smoothing log_step_count_steps enable_lars poly_rate
    use_cache cache_decoded_image use_async_checkpointing stop_threshold use_eval_runner use_train_runner
    tpu_cores_per_host image_size distributed_group_size output_summaries enable_auto_tracing gin_config
    gin_bindings attn_dropout batch_per_core batch_size_per_core beta1 beta2 colocate_gradients data_path
    decay_exponent decay_type embed_dropout encoder_path epsilon eval_steps input iterations length lr
    max_steps memory_saving_checkpoints memory_saving_gradients model model_path n_ctx n_embd n_head n_layer
    n_vocab only_train_transformer_layers opt_name predict_batch_size predict_path res_dropout
    scale_by_depth scale_by_in text_len top_k warmup_steps
""".split()

# graphcore/examples 32fc7bd and 187775b: miniDALL-E/args.py
DALLE = """
    config batch-size epochs batches-per-step replication-factor gradient-accumulation stochastic-rounding
    embedding-serialization-factor enable-half-partials enable-rts optimizer-state-offchip ipus-per-replica
    layers-per-ipu cls-ipu-id embedding-ipu-id matmul-proportion async-dataloader random-seed fp16 optimizer
    learning-rate lr-decay lr-scheduler loss-scaling weight-decay enable-half-first-order-momentum
    hidden-size text-seq-len num-hidden-layers num-attention-heads dim-head ff-dropout attn-dropout
    sandwich-norm loss-img-weight attn-types bpe-path truncate-captions byteio input-folder generated-data
    synthetic-data checkpoint-output-dir checkpoint-save-steps pretrained-checkpoint vae_path
    vqgan_model_path vqgan_config_path dataloader-workers wandb wandb-project-name compile-only
    executable-cache-dir profile-dir
""".split()

# allenai/allennlp 1bf7fc7: `allennlp train`, and the constructors that ViLBERT's config fills
_ALLENNLP = {
    "": """
        train_data_path validation_data_path test_data_path evaluate_on_test datasets_for_vocab_creation
        validation_dataset_reader validation_data_loader batch_weight_key include_in_archive random_seed
        numpy_seed pytorch_seed s serialization-dir r recover f force node-rank dry-run
        file-friendly-logging include-package
    """,
    "dataset_reader.": """
        type image_loader image_dir image_featurizer region_detector answer_vocab feature_cache_dir
        feature_cache_read_only cuda_device max_instances image_processing_batch_size
        run_image_feature_extraction multiple_answers_per_question manual_distributed_sharding
        manual_multi_process_sharding
    """,
    "dataset_reader.tokenizer.": """
        type model_name add_special_tokens max_length stride tokenizer_kwargs
    """,
    "dataset_reader.token_indexers.tokens.": """
        type model_name namespace max_length tokenizer_kwargs
    """,
    "model.": """
        type model_name image_feature_dim image_num_hidden_layers image_hidden_size
        image_num_attention_heads combined_hidden_size combined_num_attention_heads pooled_output_dim
        image_intermediate_size image_attention_dropout image_hidden_dropout image_biattention_id
        text_biattention_id text_fixed_layer image_fixed_layer pooled_dropout fusion_method ignore_text
        ignore_image
    """,
    "vocabulary.": """
        type directory min_count.answers max_vocab_size non_padded_namespaces pretrained_files
        only_include_pretrained_words tokens_to_add min_pretrained_embeddings padding_token oov_token
    """,
    "data_loader.": """
        batch_size drop_last shuffle batch_sampler batches_per_epoch num_workers max_instances_in_memory
        start_method
    """,
    "distributed.": """
        cuda_devices num_nodes master_address master_port
    """,
    "trainer.": """
        patience validation_metric num_epochs cuda_device grad_norm grad_clipping
        num_gradient_accumulation_steps use_amp no_grad momentum_scheduler tensorboard_writer moving_average
        batch_callbacks epoch_callbacks end_callbacks trainer_callbacks
    """,
    "trainer.optimizer.": """
        type parameter_groups lr betas eps weight_decay correct_bias amsgrad
    """,
    "trainer.learning_rate_scheduler.": """
        type num_steps_per_epoch warmup_steps last_epoch
    """,
    "trainer.checkpointer.": """
        keep_serialized_model_every_num_seconds num_serialized_models_to_keep model_save_interval
    """,
}
VILBERT = [section + name for section, names in _ALLENNLP.items() for name in names.split()]
