/* What an Ollama model has beside its weights: the parts of its Modelfile, which are layers of its manifest.
 */
#pragma once

#include "base/json/json.h"

/* The manifest at `path`, or NULL. */
json_object *modelfile_manifest(const char *path, sl_error *error);

/* The hash of a manifest's layer of one kind, such as "model"; or NULL. */
const char *modelfile_layer(const json_object *manifest, const char *kind);

/* An object with those that the model has of "template", "renderer" and "system", which are strings, "params"
 * and "messages". It refuses what Sluice cannot honour. `weights` is the path of the GGUF blob. */
json_object *modelfile_read(const char *manifest, const char *weights, sl_error *error);

/* A catalog has that object among its settings under this key. No value in a GGUF file is an object, so a
 * file cannot pose as one. */
#define MODELFILE_KEY "modelfile"
