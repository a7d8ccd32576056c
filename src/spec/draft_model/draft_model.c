#include "spec/draft_model/draft_model.h"

#include "spec/expand.h"

#include <math.h>
#include <stdlib.h>

enum {
    READING_ROWS = 64,
    NOT_RUN = -2,
};

struct draft_model {
    struct drafter drafter;
    struct resident weights;
    const struct draft_request *request;

    struct sequence *sequence;
    /* This round's guesses as tentative rows of the sequence. The root is COMMITTED. */
    int16_t nodes[DRAFT_NODE_LIMIT];
    bool proposed;
};

uint32_t draft_model_rows(uint32_t size)
{
    return MAX(MIN(2 * size, size + 2 * PROPOSAL_WIDTH), READING_ROWS);
}

uint64_t draft_model_bytes(const struct draft_model_design *design, uint32_t tokens, uint32_t size)
{
    const struct model_layout *layout = design->layout;
    return resident_bytes(layout) + forward_bytes(layout, READING_ROWS, PROPOSAL_WIDTH) +
           sequence_bytes(&layout->kv, MIN(tokens, layout->config.max_positions), draft_model_rows(size),
                          draft_model_rows(size));
}

static void begin(struct drafter *drafter, const struct draft_request *request)
{
    struct draft_model *self = (struct draft_model *)drafter;
    sequence_free(self->sequence);
    self->sequence = NULL;
    self->request = request;
    self->proposed = false;
    drafter->seen = 0;
}

static void fall_asleep(struct drafter *drafter)
{
    struct draft_model *self = (struct draft_model *)drafter;
    begin(drafter, self->request);
    resident_unload(&self->weights);
    drafter->awake = false;
}

/* The target's vocabulary may be padded further. Any token will do in place of one from there. */
static struct row row_for(const struct draft_model *self, sl_token token, int32_t parent, bool wants_logits)
{
    bool known = (uint32_t)token < self->weights.model->layout->vocab_size;
    return (struct row){self->sequence, known ? token : 0, parent, wants_logits};
}

static bool run(struct draft_model *self, const struct row *rows, uint32_t count, sl_error *error)
{
    bool ok = forward(self->weights.model, rows, count, self->request->on_layer, error);
    resident_count_reads(&self->weights);
    return ok;
}

/* Runs the text's next tokens, tentatively. */
static bool read_on(struct draft_model *self, const struct draft *draft, uint32_t count, bool wants_logits,
                    sl_error *error)
{
    struct row rows[READING_ROWS];
    for (uint32_t i = 0; i < count; i++)
        rows[i] = row_for(self, draft->text[self->drafter.seen + i], (int32_t)i - 1,
                          wants_logits && i + 1 == count);
    return run(self, rows, count, error);
}

static bool commit(struct draft_model *self, int32_t last, sl_error *error)
{
    bool ok = forward_commit(self->weights.model, self->sequence, last, error);
    self->drafter.seen = self->sequence->length;
    return ok;
}

static bool wake(struct drafter *drafter, const struct draft *draft, sl_error *error)
{
    struct draft_model *self = (struct draft_model *)drafter;
    bool cold = !drafter->awake;
    if (cold && !resident_load(&self->weights, error)) {
        resident_unload(&self->weights);
        return false;
    }
    drafter->awake = true;
    if (!self->sequence)
        self->sequence =
            sequence_create(&self->weights.model->kv, draft_model_rows(self->request->size_limit), error);
    if (!self->sequence)
        return false;
    /* A few tokens ride along with the root for less than a pass of their own. The first pass also loads the
     * weights, and must not be timed as a proposal. */
    for (size_t behind; (behind = draft->length - 1 - drafter->seen) >= (cold ? 1 : PROPOSAL_WIDTH / 2);) {
        uint32_t count = (uint32_t)MIN(behind, READING_ROWS);
        if (!read_on(self, draft, count, cold, error) || !commit(self, (int32_t)count - 1, error))
            return false;
        cold = false;
    }
    return true;
}

static void offer(struct draft_model *self, struct draft *draft, node_id id, uint32_t logit_row)
{
    const struct draft_request *request = self->request;
    uint32_t vocab_size = MIN(self->weights.model->layout->vocab_size, request->model->layout->vocab_size);
    draft_expand((struct draft_logits){forward_logits(self->weights.model, logit_row), vocab_size, NAN},
                 request, draft, id);
}

static bool propose_at_root(struct draft_model *self, struct draft *draft, sl_error *error)
{
    uint32_t count = (uint32_t)(draft->length - self->drafter.seen);
    if (!read_on(self, draft, count, true, error))
        return false;
    offer(self, draft, ROOT, 0);
    for (size_t id = 0; id < DRAFT_NODE_LIMIT; id++)
        self->nodes[id] = id == ROOT ? COMMITTED : NOT_RUN;
    self->proposed = true;
    return commit(self, (int32_t)count - 1, error);
}

static bool propose(struct drafter *drafter, struct draft *draft, const node_id *ids, uint32_t count,
                    sl_error *error)
{
    struct draft_model *self = (struct draft_model *)drafter;
    if (*ids == ROOT) {
        if (!propose_at_root(self, draft, error))
            return false;
        ids++;
        count--;
    }
    size_t held = self->sequence->tentative.count;
    count = (uint32_t)MIN(count, self->sequence->draft_limit - held);
    struct row rows[PROPOSAL_WIDTH];
    for (uint32_t i = 0; i < count; i++) {
        const struct draft_node *node = &draft->nodes[ids[i]];
        rows[i] = row_for(self, node->token, self->nodes[node->parent], true);
        self->nodes[ids[i]] = (int16_t)(held + i);
    }
    if (count && !run(self, rows, count, error))
        return false;
    for (uint32_t i = 0; i < count; i++)
        offer(self, draft, ids[i], i);
    return true;
}

static bool accept_path(struct drafter *drafter, const struct draft *draft, node_id last, sl_error *error)
{
    struct draft_model *self = (struct draft_model *)drafter;
    if (!self->proposed)
        return true;
    self->proposed = false;
    while (self->nodes[last] == NOT_RUN)
        last = draft->nodes[last].parent;
    return commit(self, self->nodes[last], error);
}

static void close_draft_model(struct drafter *drafter)
{
    fall_asleep(drafter);
    free(drafter);
}

struct drafter *draft_model_open(const struct draft_model_design *design, struct drafter_env env,
                                 sl_error *error)
{
    struct draft_model *self = allocate(1, sizeof *self, error);
    if (!self)
        return NULL;
    *self = (struct draft_model){{.context = design->layout->config.max_positions,
                                  .begin = begin,
                                  .propose = propose,
                                  .accept = accept_path,
                                  .wake = wake,
                                  .sleep = fall_asleep,
                                  .close = close_draft_model},
                                 .weights = {&design->quantized, design->layout, .env = env}};
    return &self->drafter;
}
