/* Reads an Ollama model's Modelfile. Ollama stores each part of it as a blob, which the model's manifest
 * lists as a layer beside the weights. */
#pragma once

#include "base/json/json.h"

/* Returns the object in a manifest or a config blob, or NULL. */
json_object *modelfile_json(const char *path, sl_error *error);

/* Returns the hash of the manifest's layer of one kind, such as "model", or NULL. */
const char *modelfile_layer(const json_object *manifest, const char *kind);

/* Returns an object with the parts that the model has: the strings "template", "renderer" and "system", the
 * object "params" and the array "messages". Fails if a part is not supported. `weights` is the path of the
 * GGUF blob. */
json_object *modelfile_read(const char *manifest, const char *weights, sl_error *error);
