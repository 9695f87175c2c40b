"""Writes the files beside this one with real TensorFlow 2.22, which the project does not install.

Run it in this folder. `gpt2/` is a tiny GPT-2 in OpenAI's layout after one Adam step, `expected.json` holds
what TensorFlow computed from it, and `types/` has one variable of each type, spread over several shards.
"""

import json
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf

VOCABULARY, POSITIONS, WIDTH, HEADS, LAYERS = 7, 5, 4, 2, 2
IDS = [3, 0, 6, 2]
RANDOM = np.random.default_rng(0)


def variable(name, *shape):
    return tf.get_variable(f"model/{name}", initializer=RANDOM.normal(0, 0.7, shape).astype("float32"))


def normalize(x, name):
    mean, variance = tf.nn.moments(x, [-1], keepdims=True)
    return (x - mean) / tf.sqrt(variance + 1e-5) * variable(f"{name}/g", WIDTH) + variable(f"{name}/b", WIDTH)


def project(x, name, width):
    return x @ variable(f"{name}/w", 1, x.shape[-1], width)[0] + variable(f"{name}/b", width)


def attend(x):
    q, k, v = tf.unstack(tf.reshape(x, [len(IDS), 3, HEADS, WIDTH // HEADS]), axis=1)
    future = np.triu(np.full((len(IDS), len(IDS)), -1e10, "float32"), 1)
    weights = tf.nn.softmax(tf.einsum("thd,shd->hts", q, k) / (WIDTH // HEADS) ** 0.5 + future)
    return tf.reshape(tf.einsum("hts,shd->thd", weights, v), [len(IDS), WIDTH])


def logits():
    table = variable("wte", VOCABULARY, WIDTH)
    x = tf.gather(table, IDS) + variable("wpe", POSITIONS, WIDTH)[: len(IDS)]
    for h in (f"h{n}" for n in range(LAYERS)):
        attended = attend(project(normalize(x, f"{h}/ln_1"), f"{h}/attn/c_attn", 3 * WIDTH))
        x += project(attended, f"{h}/attn/c_proj", WIDTH)
        wide = project(normalize(x, f"{h}/ln_2"), f"{h}/mlp/c_fc", 4 * WIDTH)
        wide *= (1 + tf.tanh((2 / np.pi) ** 0.5 * (wide + 0.044715 * wide**3))) / 2
        x += project(wide, f"{h}/mlp/c_proj", WIDTH)
    return tf.matmul(normalize(x, "ln_f"), table, transpose_b=True)


def save(session, prefix, **options):
    Path(prefix).parent.mkdir(exist_ok=True)
    saver = tf.train.Saver(save_relative_paths=True, **options)
    saver.save(session, prefix, write_meta_graph=False)


with tf.Graph().as_default(), tf.Session() as session:
    output = logits()
    adam = tf.train.AdamOptimizer(0.01, epsilon=1e-3)
    step = adam.minimize(tf.reduce_mean(output**2), tf.train.get_or_create_global_step())
    session.run(tf.global_variables_initializer())
    session.run(step)
    save(session, "gpt2/model.ckpt")
    expected = {"ids": IDS, "logits": session.run(output).tolist()}
    session.run(step)
    weights = session.run({weight.op.name: weight for weight in tf.trainable_variables()})
    watched = {"wte.weight": "model/wte", "h.0.attn.c_proj.weight": "model/h0/attn/c_proj/w"}
    expected["after_another_step"] = {
        ours: weights[name].squeeze().tolist() for ours, name in watched.items()
    }
hparams = {"n_vocab": VOCABULARY, "n_ctx": POSITIONS, "n_embd": WIDTH, "n_head": HEADS, "n_layer": LAYERS}
Path("gpt2/hparams.json").write_text(json.dumps(hparams) + "\n")
Path("expected.json").write_text(json.dumps(expected) + "\n")

with tf.Graph().as_default(), tf.Session(config=tf.ConfigProto(device_count={"CPU": 2})) as session:
    types = ["float32", "float64", "float16", "bfloat16", "int8", "int16", "int32", "int64", "uint8", "bool"]
    for number, name in enumerate(types):
        with tf.device(f"/cpu:{number % 2}"):
            tf.Variable(tf.cast([[0, 1, 2], [3, 4, 100]], name), name=name)
    tf.Variable("words", name="string")
    tf.Variable(tf.zeros([0, 3]), name="empty")
    tf.get_variable(
        "partitioned", [4], partitioner=tf.fixed_size_partitioner(2), initializer=tf.ones_initializer()
    )
    session.run(tf.global_variables_initializer())
    save(session, "types/model.ckpt", sharded=True)
