/* A whole engine on a tiny model, for tests that compare its requests with those of a plain one. */
#pragma once

#include "tiny_model.h"

#include "api/model.h"
#include "api/session.h"
#include "engine/engine.h"

enum { ERRAND_PROMPT = 400, ERRAND_REPLY = 48 };

enum rig_drafter { RIG_NO_DRAFTER, RIG_DRAFT_MODEL, RIG_DFLASH, RIG_EAGLE, RIG_DRAFTERS };

/* Models that are written and opened when they are first wanted. */
struct stable {
    void *folder; /* which is also XDG_CACHE_HOME */
    char *shelf;  /* a path in it for the prefix cache */
    sl_model *models[TINY_KINDS][2][RIG_DRAFTERS];
};

/* Setup and teardown that make *state a stable. */
int stable_setup(void **state);
int stable_teardown(void **state);

/* The target, or for another than RIG_NO_DRAFTER a drafter for it. */
const sl_model *stable_model(struct stable *stable, struct tiny_recipe recipe, enum rig_drafter drafter);

/* A request, and what it gives on an engine that does nothing clever. */
struct errand {
    sl_request request;
    sl_token text[ERRAND_PROMPT + ERRAND_REPLY]; /* the prompt, and then that engine's reply */
    size_t prompt_count;
    uint64_t hashes[ERRAND_REPLY]; /* of that engine's logits */

    uint32_t patience; /* unless it is zero, the request is cancelled at this callback */
    bool squeezes;     /* its callbacks take memory from the weights, as a neighbour does in mid-pass */

    /* Of its last run. */
    struct ledger *ledger;
    struct generation generation;
    uint32_t callbacks, rows;
    bool learning, strayed;
};

/* Fills in the replies and the hashes. Each prompt may be made of the texts before it, by `compose`. */
void errands_learn(const sl_model *model, uint32_t kv_bits, struct errand *errands, size_t count,
                   void (*compose)(void *context, struct errand *errands, size_t index), void *context);

struct rig_options {
    sl_engine_options engine; /* its budgets are what is wanted beyond the least; zero is no KV budget */
    uint32_t tokens;          /* that the least is for */
    uint32_t max_batch;
    bool caches;
    const char *shelf; /* or NULL */
};

struct rig {
    sl_session *handle;
    struct engine *engine;
    uint64_t charged; /* at the start */
};

/* Turns the options' budgets into whole ones. */
void rig_settle(const sl_model *model, struct rig_options *options);

bool rig_open(struct rig *rig, const sl_model *model, const struct rig_options *options, sl_error *error);

/* Fails the test unless the ledger is back where it started. */
void rig_close(struct rig *rig);

/* One that is refused counts as failed. Call errand_check when the engine is done with it. */
void rig_submit(struct rig *rig, struct errand *errand);
void rig_drain(struct rig *rig);

/* Fails the test unless the run gave the plain engine's bits: all of them, or if it failed or was cancelled,
 * as far as it came. Returns its error, or NULL. */
const sl_error *errand_check(struct errand *errand);
