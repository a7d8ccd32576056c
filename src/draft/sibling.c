#include "draft/sibling.h"

#include <math.h>
#include <stdlib.h>

enum {
    OPTIONS = 6,
    READING_ROWS = 64,
    NOT_RUN = -2,
};

struct sibling {
    struct drafter drafter;
    const struct sibling_design *design;
    struct device *device;
    struct ledger *ledger;
    struct reader_options reading;
    uint64_t *bytes_read;
    const struct client *client;

    struct source *disk, *source;
    struct model *model;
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
    return READER_BYTES + narrowing_source_bytes() + model_bytes(blueprint) +
           ledger_cost(inventory_smallest(&blueprint->inventory)) +
           forward_bytes(blueprint, READING_ROWS, PROPOSAL_WIDTH) +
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
    model_close(self->model);
    if (self->source)
        self->source->close(self->source);
    if (self->disk) {
        self->disk->close(self->disk);
        ledger_credit(self->ledger, READER_BYTES);
    }
    self->model = NULL;
    self->source = self->disk = NULL;
    drafter->awake = false;
}

static bool load(struct sibling *self, sl_error *error)
{
    const struct blueprint *blueprint = self->design->blueprint;
    if (!ledger_charge(self->ledger, READER_BYTES, error))
        return false;
    self->disk = reader_open(blueprint->catalog->files, blueprint->catalog->file_count, self->reading, error);
    if (!self->disk) {
        ledger_credit(self->ledger, READER_BYTES);
        return false;
    }
    self->source = narrowing_open(&self->design->narrowing, self->disk, self->ledger, error);
    if (self->source)
        self->model = model_open(blueprint, self->source, self->device, self->ledger, error);
    if (!self->model)
        return false;
    self->model->spill_options =
        (struct spill_options){.reading = self->reading, .bytes_read = &self->disk->bytes_requested};
    return self->drafter.awake = true;
}

/* The target's vocabulary may be padded further. Any token will do in place of one from there. */
static struct row row_for(const struct sibling *self, sl_token token, int32_t parent, bool wants_logits)
{
    bool known = (uint32_t)token < self->model->blueprint->vocabulary;
    return (struct row){self->sequence, known ? token : 0, parent, wants_logits};
}

static bool run(struct sibling *self, const struct row *rows, uint32_t count, sl_error *error)
{
    uint64_t before = self->disk->bytes_requested;
    bool ok = forward(self->model, rows, count, self->client->checkpoint, error);
    *self->bytes_read += self->disk->bytes_requested - before;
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
    if (cold && !load(self, error))
        return false;
    if (!self->sequence)
        self->sequence = sequence_create(self->model, sibling_rows(self->client->size_limit), error);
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

/* The odds of one option against all the others. */
static struct cue cue_for(const struct option *options, uint32_t count, uint32_t which)
{
    double others = 1e-6;
    for (uint32_t i = 0; i < count; i++)
        others += i == which ? 0 : exp(fmin(options[i].score - options[which].score, 30));
    double log_odds = -log(others);
    return (struct cue){.rank = (uint8_t)MIN(which, RANK_LATER),
                        .level = (uint8_t)fmin(fmax(log_odds / 2 + CUE_LEVELS / 2.0, 0), CUE_LEVELS - 1),
                        .log_odds = (float)(0.75 * fmin(fmax(log_odds, -8), 4))};
}

static void offer(struct sibling *self, struct draft *draft, guess_id id, uint32_t logit_row)
{
    const struct client *client = self->client;
    uint32_t vocabulary =
        MIN(self->model->blueprint->vocabulary, client->target->model->blueprint->vocabulary);
    struct option options[OPTIONS];
    uint32_t count = client->rank(client->context, draft, id, forward_logits(self->model, logit_row),
                                  vocabulary, options, OPTIONS);
    for (guess_id child = draft->guesses[id].first_child; child != NO_GUESS;
         child = draft->guesses[child].next_sibling)
        draft_offer(draft, id, draft->guesses[child].token, ORIGIN_MODEL,
                    (struct cue){.rank = RANK_UNNAMED, .log_odds = -2});
    for (uint32_t i = 0; i < count; i++)
        draft_offer(draft, id, options[i].token, ORIGIN_MODEL, cue_for(options, count, i));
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

struct drafter *sibling_open(const struct sibling_design *design, struct device *device,
                             struct ledger *ledger, struct reader_options reading, uint64_t *bytes_read,
                             sl_error *error)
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
                             design,
                             device,
                             ledger,
                             .reading = reading};
    self->bytes_read = bytes_read;
    return &self->drafter;
}
