#include "spec/draft_model/draft_model.h"

#include "spec/expand.h"

#include <math.h>
#include <stdlib.h>

enum {
    READING_ROWS = 64,
    NOT_RUN = -2,
};

struct sibling {
    struct drafter drafter;
    struct resident weights;
    const struct client *client;

    struct sequence *sequence;
    /* This round's guesses as tentative rows of the sequence. The root is COMMITTED. */
    int16_t nodes[GUESS_LIMIT];
    bool proposed;
};

uint32_t sibling_rows(uint32_t size)
{
    return MAX(MIN(2 * size, size + 2 * PROPOSAL_WIDTH), READING_ROWS);
}

uint64_t sibling_bytes(const struct sibling_design *design, uint32_t tokens, uint32_t size)
{
    const struct blueprint *blueprint = design->blueprint;
    return resident_bytes(blueprint) + forward_bytes(blueprint, READING_ROWS, PROPOSAL_WIDTH) +
           sequence_bytes(blueprint, MIN(tokens, blueprint->description.context), sibling_rows(size),
                          sibling_rows(size));
}

static void begin(struct drafter *drafter, const struct client *client)
{
    struct sibling *self = (struct sibling *)drafter;
    sequence_free(self->sequence);
    self->sequence = NULL;
    self->client = client;
    self->proposed = false;
    drafter->seen = 0;
}

static void fall_asleep(struct drafter *drafter)
{
    struct sibling *self = (struct sibling *)drafter;
    begin(drafter, self->client);
    resident_unload(&self->weights);
    drafter->awake = false;
}

/* The target's vocabulary may be padded further. Any token will do in place of one from there. */
static struct row row_for(const struct sibling *self, sl_token token, int32_t parent, bool wants_logits)
{
    bool known = (uint32_t)token < self->weights.model->blueprint->vocabulary;
    return (struct row){self->sequence, known ? token : 0, parent, wants_logits};
}

static bool run(struct sibling *self, const struct row *rows, uint32_t count, sl_error *error)
{
    bool ok = forward(self->weights.model, rows, count, self->client->checkpoint, error);
    resident_count_reads(&self->weights);
    return ok;
}

/* Runs the text's next tokens, tentatively. */
static bool read_on(struct sibling *self, const struct draft *draft, uint32_t count, bool wants_logits,
                    sl_error *error)
{
    struct row rows[READING_ROWS];
    for (uint32_t i = 0; i < count; i++)
        rows[i] = row_for(self, draft->text[self->drafter.seen + i], (int32_t)i - 1,
                          wants_logits && i + 1 == count);
    return run(self, rows, count, error);
}

static bool commit(struct sibling *self, int32_t last, sl_error *error)
{
    bool ok = sequence_commit(self->sequence, last, error);
    self->drafter.seen = self->sequence->length;
    return ok;
}

static bool wake(struct drafter *drafter, const struct draft *draft, sl_error *error)
{
    struct sibling *self = (struct sibling *)drafter;
    bool cold = !drafter->awake;
    if (cold && !resident_load(&self->weights, error)) {
        resident_unload(&self->weights);
        return false;
    }
    drafter->awake = true;
    if (!self->sequence)
        self->sequence = sequence_create(self->weights.model, sibling_rows(self->client->size_limit), error);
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

static void offer(struct sibling *self, struct draft *draft, guess_id id, uint32_t logit_row)
{
    const struct client *client = self->client;
    uint32_t vocabulary =
        MIN(self->weights.model->blueprint->vocabulary, client->target->model->blueprint->vocabulary);
    opinion_offer((struct opinion){forward_logits(self->weights.model, logit_row), vocabulary, NAN}, client,
                  draft, id);
}

static bool propose_at_root(struct sibling *self, struct draft *draft, sl_error *error)
{
    uint32_t count = (uint32_t)(draft->length - self->drafter.seen);
    if (!read_on(self, draft, count, true, error))
        return false;
    offer(self, draft, ROOT, 0);
    for (size_t id = 0; id < GUESS_LIMIT; id++)
        self->nodes[id] = id == ROOT ? COMMITTED : NOT_RUN;
    self->proposed = true;
    return commit(self, (int32_t)count - 1, error);
}

static bool propose(struct drafter *drafter, struct draft *draft, const guess_id *guesses, uint32_t count,
                    sl_error *error)
{
    struct sibling *self = (struct sibling *)drafter;
    if (*guesses == ROOT) {
        if (!propose_at_root(self, draft, error))
            return false;
        guesses++;
        count--;
    }
    size_t held = self->sequence->nodes.count;
    count = (uint32_t)MIN(count, self->sequence->draft_limit - held);
    struct row rows[PROPOSAL_WIDTH];
    for (uint32_t i = 0; i < count; i++) {
        const struct guess *guess = &draft->guesses[guesses[i]];
        rows[i] = row_for(self, guess->token, self->nodes[guess->parent], true);
        self->nodes[guesses[i]] = (int16_t)(held + i);
    }
    if (count && !run(self, rows, count, error))
        return false;
    for (uint32_t i = 0; i < count; i++)
        offer(self, draft, guesses[i], i);
    return true;
}

static bool accept_path(struct drafter *drafter, const struct draft *draft, guess_id last, sl_error *error)
{
    struct sibling *self = (struct sibling *)drafter;
    if (!self->proposed)
        return true;
    self->proposed = false;
    while (self->nodes[last] == NOT_RUN)
        last = draft->guesses[last].parent;
    return commit(self, self->nodes[last], error);
}

static void close_sibling(struct drafter *drafter)
{
    fall_asleep(drafter);
    free(drafter);
}

struct drafter *sibling_open(const struct sibling_design *design, struct premises premises, sl_error *error)
{
    struct sibling *self = allocate(1, sizeof *self, error);
    if (!self)
        return NULL;
    *self = (struct sibling){{.context = design->blueprint->description.context,
                              .begin = begin,
                              .propose = propose,
                              .accept = accept_path,
                              .wake = wake,
                              .sleep = fall_asleep,
                              .close = close_sibling},
                             .weights = {&design->narrowing, design->blueprint, .premises = premises}};
    return &self->drafter;
}
