#include "spec/draft_model/draft_model.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define REMEDY "choose a smaller model of the same family"

/* Models of one family differ in their control tokens and padding, which a reply seldom holds. */
enum { UNMATCHED_LIMIT = 1024 };

static bool is_text(const struct tokenizer *tokenizer, sl_token token)
{
    size_t length;
    const char *piece = tokenizer_piece(tokenizer, token, &length);
    return length && !tokenizer_is_hidden(tokenizer, token) && !(length > 4 && memcmp(piece, "[PAD", 4) == 0);
}

static bool check_tokenizer(const struct tokenizer *own, const struct tokenizer *target, sl_error *error)
{
    size_t unmatched = 0, size = MAX(tokenizer_vocab_size(own), tokenizer_vocab_size(target));
    for (sl_token token = 0; (size_t)token < size; token++) {
        size_t own_length, length;
        const char *own_piece = tokenizer_piece(own, token, &own_length);
        const char *piece = tokenizer_piece(target, token, &length);
        if (!is_text(own, token) || !is_text(target, token))
            unmatched += is_text(own, token) || is_text(target, token);
        else if (own_length != length || memcmp(own_piece, piece, length) != 0)
            return FAIL(error, SL_ERROR_ARGUMENT,
                        "the drafter has another tokenizer: its token %d is not the model's; " REMEDY, token);
    }
    return unmatched <= UNMATCHED_LIMIT ||
           FAIL(error, SL_ERROR_ARGUMENT,
                "the drafter has another tokenizer: it has %zu tokens and the model's has %zu; " REMEDY,
                tokenizer_vocab_size(own), tokenizer_vocab_size(target));
}

struct draft_model_design *draft_model_design(const struct catalog *catalog, const struct tokenizer *own,
                                              const struct tokenizer *target, sl_error *error)
{
    if (!check_tokenizer(own, target, error))
        return NULL;
    struct draft_model_design *model = allocate(1, sizeof *model, error);
    if (model && quantized_view_init(&model->quantized, catalog, DTYPE_Q8_0, error))
        model->layout = layout_create(&model->quantized.catalog, error);
    if (!model || !model->layout) {
        draft_model_design_free(model);
        return NULL;
    }
    resident_adopt(model->layout, &model->quantized);
    return model;
}

void draft_model_design_free(struct draft_model_design *model)
{
    if (!model)
        return;
    layout_free(model->layout);
    quantized_view_free(&model->quantized);
    free(model);
}

enum { PREFILL_ROWS = 64 };

struct model_drafter {
    struct drafter drafter;
    struct resident weights;
    const struct draft_request *request;

    struct sequence *sequence;
    /* Each node's tentative row in the sequence, or NOT_RUN. The root's is COMMITTED. */
    int16_t rows[DRAFT_NODE_LIMIT];
    bool proposed;
};

uint32_t draft_model_rows(uint32_t size)
{
    return MAX(MIN(2 * size, size + 2 * PROPOSAL_WIDTH), PREFILL_ROWS);
}

uint64_t draft_model_bytes(const struct draft_model_design *model, uint32_t tokens, uint32_t size)
{
    const struct model_layout *layout = model->layout;
    return resident_bytes(layout) + forward_bytes(layout, PREFILL_ROWS, PROPOSAL_WIDTH) +
           sequence_bytes(&layout->kv, MIN(tokens, layout->config.max_positions), draft_model_rows(size),
                          draft_model_rows(size));
}

static void begin(struct drafter *drafter, const struct draft_request *request)
{
    struct model_drafter *self = (struct model_drafter *)drafter;
    sequence_free(self->sequence);
    self->sequence = NULL;
    self->request = request;
    self->proposed = false;
    drafter->seen = 0;
}

static void unload(struct drafter *drafter)
{
    struct model_drafter *self = (struct model_drafter *)drafter;
    begin(drafter, self->request);
    resident_unload(&self->weights);
    drafter->awake = false;
}

/* The target's vocabulary may have more padding. Any token can stand in for one from there. */
static struct row row_for(const struct model_drafter *self, sl_token token, int32_t parent, bool wants_logits)
{
    bool known = (uint32_t)token < self->weights.model->layout->vocab_size;
    return (struct row){self->sequence, known ? token : 0, parent, wants_logits};
}

static bool run(struct model_drafter *self, const struct row *rows, uint32_t count, sl_error *error)
{
    bool ok = forward(self->weights.model, rows, count, self->request->on_layer, error);
    resident_count_reads(&self->weights);
    return ok;
}

/* Runs the text's next tokens, tentatively. */
static bool run_text(struct model_drafter *self, const struct draft *draft, uint32_t count, bool wants_logits,
                     sl_error *error)
{
    struct row rows[PREFILL_ROWS];
    for (uint32_t i = 0; i < count; i++)
        rows[i] = row_for(self, draft->text[self->drafter.seen + i], (int32_t)i - 1,
                          wants_logits && i + 1 == count);
    return run(self, rows, count, error);
}

static bool commit(struct model_drafter *self, int32_t last, sl_error *error)
{
    bool ok = forward_commit(self->weights.model, self->sequence, last, error);
    self->drafter.seen = self->sequence->length;
    return ok;
}

static bool wake(struct drafter *drafter, const struct draft *draft, sl_error *error)
{
    struct model_drafter *self = (struct model_drafter *)drafter;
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
    /* The last few tokens are left for the root's pass, which is cheaper than one of their own. But the first
     * pass also loads the weights, so it must happen here, where it is not timed as a proposal. */
    while (draft->length - 1 - drafter->seen >= (cold ? 1 : PROPOSAL_WIDTH / 2)) {
        uint32_t count = (uint32_t)MIN(draft->length - 1 - drafter->seen, PREFILL_ROWS);
        if (!run_text(self, draft, count, cold, error) || !commit(self, (int32_t)count - 1, error))
            return false;
        cold = false;
    }
    return true;
}

static void offer(struct model_drafter *self, struct draft *draft, node_id id, uint32_t logit_row)
{
    const struct draft_request *request = self->request;
    uint32_t vocab_size = MIN(self->weights.model->layout->vocab_size, request->model->layout->vocab_size);
    draft_expand((struct draft_logits){forward_logits(self->weights.model, logit_row), vocab_size, NAN},
                 request, draft, id);
}

static bool propose_at_root(struct model_drafter *self, struct draft *draft, sl_error *error)
{
    uint32_t count = (uint32_t)(draft->length - self->drafter.seen);
    if (!run_text(self, draft, count, true, error))
        return false;
    offer(self, draft, ROOT, 0);
    for (size_t id = 0; id < DRAFT_NODE_LIMIT; id++)
        self->rows[id] = id == ROOT ? COMMITTED : NOT_RUN;
    self->proposed = true;
    return commit(self, (int32_t)count - 1, error);
}

static bool propose(struct drafter *drafter, struct draft *draft, const node_id *ids, uint32_t count,
                    sl_error *error)
{
    struct model_drafter *self = (struct model_drafter *)drafter;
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
        rows[i] = row_for(self, node->token, self->rows[node->parent], true);
        self->rows[ids[i]] = (int16_t)(held + i);
    }
    if (count && !run(self, rows, count, error))
        return false;
    for (uint32_t i = 0; i < count; i++)
        offer(self, draft, ids[i], i);
    return true;
}

static bool accept_path(struct drafter *drafter, const struct draft *draft, node_id last, sl_error *error)
{
    struct model_drafter *self = (struct model_drafter *)drafter;
    if (!self->proposed)
        return true;
    self->proposed = false;
    while (self->rows[last] == NOT_RUN)
        last = draft->nodes[last].parent;
    return commit(self, self->rows[last], error);
}

static void close_draft_model(struct drafter *drafter)
{
    unload(drafter);
    free(drafter);
}

struct drafter *draft_model_open(const struct draft_model_design *model, struct drafter_env env,
                                 sl_error *error)
{
    struct model_drafter *self = allocate(1, sizeof *self, error);
    if (!self)
        return NULL;
    *self =
        (struct model_drafter){{.context = model->layout->config.max_positions,
                                .begin = begin,
                                .propose = propose,
                                .accept = accept_path,
                                .wake = wake,
                                .sleep = unload,
                                .close = close_draft_model},
                               .weights = {.view = &model->quantized, .layout = model->layout, .env = env}};
    return &self->drafter;
}
