/* Finds the models that are already on this machine, and names them. It searches SLUICE_MODEL_DIRS, the
 * Hugging Face cache, and the folders of LM Studio, Ollama and llama.cpp. It opens no weights. */
#pragma once

#include "base/array.h"

struct local_model {
    const char *source; /* the program that keeps the model, or "folder" */
    char *name, *path;
    char *manifest;      /* the path of an Ollama model's manifest, or NULL */
    const char *problem; /* why the model cannot run, if that is known without opening it; or NULL */
};

void local_model_free(struct local_model *model);

/* Whether the model has its path for a name, because an earlier model took the name. */
bool local_is_named_by_path(const struct local_model *model);

struct local_models ARRAY_OF(struct local_model);

/* Fills in a zeroed list, in the order above. The names are unique. Free the list after a failure too. */
bool local_list(struct local_models *out, const sl_observer *observer, sl_error *error);
void local_free(struct local_models *models);

/* Sets *path, for the caller to free, to the model of this name outside the Hugging Face cache, or to NULL. A
 * name with a program's prefix, such as "ollama:", is an error unless that program has the model. */
bool local_find(const char *name, char **path, sl_error *error);

/* Fills in a zeroed `out` if the name is that of an Ollama model. The caller frees it. */
bool local_find_ollama(const char *name, struct local_model *out, sl_error *error);
