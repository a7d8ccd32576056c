/* What an Ollama model's Modelfile adds to each request. Its sampling settings are read with any model's, in
 * engine/sampling.c, and its template in chat/source.c. */
#pragma once

#include "api/model.h"

/* Fills in the model's members that come from it. */
bool modelfile_adopt(sl_model *model, const sl_observer *observer, sl_error *error);

/* Puts the model's own messages after the conversation's opening system text, and the model's system text
 * first if there is none. Most models have neither. */
bool modelfile_preface(const sl_model *model, struct conversation *conversation, sl_error *error);
