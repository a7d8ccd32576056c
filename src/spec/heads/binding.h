/* What the parts of a head use to read their settings and find their weights. The first problem sticks.
 *
 * A name may have alternatives, separated by bars. A tensor that no part asks for is refused, since it stands
 * for arithmetic that would be left out. */
#pragma once

#include "model/binder.h"
#include "model/families/settings.h"
#include "spec/heads/design.h"

#define OTHER_TARGET "; use the drafter that was trained for this model"

struct binding {
    struct binder binder;
    struct head_design *design;
    struct model_config *config;
    struct model_layout *target;
    struct settings settings;
};

bool binding_failed(struct binding *b);

/* The settings in which to look for a key: dflash_config if that has it, or else the top level. */
struct settings *binding_settings(struct binding *b, const char *key);

/* These have the same key in GGUF. */
uint32_t binding_count(struct binding *b, const char *key, int64_t fallback, uint32_t most);
bool binding_flag(struct binding *b, const char *key, bool fallback);

/* Refuses a setting that is there and is not this text. */
void binding_expect(struct binding *b, const char *key, const char *text);

/* The head was made for another model. The text completes "PATH: ". */
__attribute__((format(printf, 2, 3))) void binding_mismatch(struct binding *b, const char *format, ...);

/* NULL, without an error, if there is none. */
const struct tensor *binding_find(struct binding *b, const char *name);

struct matrix binding_matrix(struct binding *b, const char *name, uint32_t rows, uint32_t columns);
struct vector binding_norm(struct binding *b, const char *name, uint32_t length);
struct table binding_table(struct binding *b, const char *name, uint32_t columns);

/* A tensor of `stack` matrices: as that many, or as one vector. */
void binding_stack(struct binding *b, const char *name, uint32_t stack, uint32_t rows, uint32_t columns,
                   struct matrix *out);
struct vector binding_vector(struct binding *b, const char *name, uint32_t stack, uint32_t rows,
                             uint32_t columns);

const struct tensor *binding_integers(struct binding *b, const char *name, uint32_t count);

/* Binds the layers and their final norm, which is known by this name too. */
void binding_layers(struct binding *b, const char *norm);

/* The next two take the target's if the head has none, or only a copy. */
void binding_embedding(struct binding *b);
void binding_output(struct binding *b);

void binding_refuse_unclaimed(struct binding *b);

/* Reads a row of a tensor as floats. False after a failure. */
bool binding_read_row(struct binding *b, const struct catalog *catalog, const struct tensor *tensor,
                      uint64_t row, float *out);

/* The parts */

/* Fills in the description and binds everything. A NULL catalog is the target's own layer. */
void head_format_bind(struct binding *b, const struct catalog *catalog);

void block_bind(struct binding *b);
void convolutions_bind(struct binding *b);

/* Each makes itself the scorer if the head has its weights. */
void markov_bind(struct binding *b);
void selector_bind(struct binding *b);
void bridge_bind(struct binding *b);

void eagle_bind(struct binding *b);
void mtp_bind(struct binding *b);
void assistant_bind(struct binding *b);
