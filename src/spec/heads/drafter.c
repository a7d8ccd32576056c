/* A head as a drafter. Each text that it drafts for has a context of its own, and all share the weights. */
#include "base/file.h"
#include "kv/aux_hidden.h"
#include "kv/sequence.h"
#include "spec/expand.h"
#include "spec/heads/pass.h"

#include <stdlib.h>
#include <xxhash.h>

enum {
    NOT_RUN = -2,
    /* So many tokens of context are read with the root, and count toward the time of a round. */
    USUAL_ARREARS = 32,
    /* The next prompt of a conversation may not repeat the very end of this one. */
    UNSTABLE_ENDING = 32,
};

struct head {
    const struct head_design *design;
    struct resident weights;
    struct round round;
    struct scratch device_scratch, host_scratch; /* what the round leaves of the model's */
    struct head_drafter *drafters;
};

struct head_drafter {
    struct drafter drafter;
    struct head *head;
    struct head_drafter *next;
    const struct draft_request *request;

    /* The context outlasts its text, and is kept up to the mark if the next starts with the same tokens. */
    struct sequence *context;
    uint32_t mark;
    uint64_t mark_hash;

    int16_t nodes[DRAFT_NODE_LIMIT];
    int32_t node_count;
};

/* Memory */

static struct round take_round(struct pass *pass, const struct head_design *design)
{
    uint32_t guesses = design->block - design->shift, vocab_size = design->target->vocab_size;
    struct round round = {0};
    round.hidden = pass_rows(pass, guesses, pass->config->hidden_size);
    round.logits = pass_rows(pass, guesses, design->vocab_size);
    round.notes = pass_rows(pass, guesses, design->note_width);
    round.states = pass_rows(pass, NODE_LIMIT + 1, design->state_width);
    round.shortlists = pass_host(pass, (uint64_t)MAX(guesses, 1) * design->shortlist, sizeof(sl_token));
    round.token_list = pass_host(pass, design->token_list ? design->vocab_size : 0, sizeof(sl_token));
    round.row = pass_host(pass, MAX(vocab_size, pass->config->hidden_size), sizeof(float));
    round.spread = pass_host(pass, vocab_size, sizeof(float));
    return round;
}

static struct pass measure(const struct head_design *design)
{
    struct head_pass p = {forward_measure(design->layout, HEAD_ROWS), .design = design};
    p.pass.device_scratch.used = p.pass.device_scratch.peak;
    p.pass.host_scratch.used = p.pass.host_scratch.peak;
    take_round(&p.pass, design);
    design->method->measure(&p);
    return p.pass;
}

uint64_t head_bytes(const struct head_design *design)
{
    struct pass needs = measure(design);
    return resident_bytes(design->layout) + ledger_cost(needs.device_scratch.peak) +
           ledger_cost(needs.host_scratch.peak);
}

uint64_t head_host_bytes(const struct head_design *design)
{
    return ledger_cost(measure(design).host_scratch.peak);
}

uint64_t head_text_bytes(const struct head_design *design, uint32_t tokens, uint32_t rows)
{
    uint32_t held = MIN(tokens, design->target->kv.aux_window + PAGE_TOKENS);
    return aux_hidden_bytes(&design->target->kv, tokens, rows) +
           (design->method->read ? sequence_bytes(&design->layout->kv, held, NODE_LIMIT, NODE_LIMIT) : 0);
}

/* Loading */

static bool load_token_list(struct head *head, sl_error *error)
{
    enum { PIECE = 1024 };
    const struct head_design *design = head->design;
    const struct tensor *tensor = design->token_list;
    const struct catalog_file *file = &design->view.files[tensor->file];
    uint64_t piece[PIECE];
    for (uint32_t i = 0; i < design->vocab_size; i++) {
        if (i % PIECE == 0 && !file_read_at(file->fd, file->path, tensor->offset + i * sizeof *piece, piece,
                                            MIN(design->vocab_size - i, PIECE) * sizeof *piece, error))
            return false;
        uint64_t token = piece[i % PIECE] + (design->list_of_offsets ? i : 0);
        if (token >= design->target->vocab_size)
            return FAIL(error, SL_ERROR_FORMAT,
                        "%s: %s names a token that the model lacks; download the drafter again", file->path,
                        tensor->name);
        head->round.token_list[i] = (sl_token)token;
    }
    return true;
}

/* All at once, so that no proposal's time includes it. */
static bool load_matrices(struct head *head, const struct layer_callback *on_layer, sl_error *error)
{
    for (uint32_t slab = 0; slab < head->design->layout->weight_index.slabs.count; slab++) {
        struct slab_data data;
        if ((on_layer && !on_layer->proceed(on_layer->context, 0, error)) ||
            !store_take(head->weights.model->store, slab, true, &data, error))
            return false;
    }
    return true;
}

static bool load(struct head *head, const struct layer_callback *on_layer, sl_error *error)
{
    const struct head_design *design = head->design;
    struct pass pass = measure(design);
    if (!resident_load(&head->weights, error) ||
        !model_fit_scratch(head->weights.model, pass.device_scratch.peak, pass.host_scratch.peak, error))
        return false;
    pass.device_scratch = head->weights.model->device_scratch;
    pass.host_scratch = head->weights.model->host_scratch;
    head->round = take_round(&pass, design);
    head->device_scratch = pass.device_scratch;
    head->host_scratch = pass.host_scratch;
    for (uint32_t token = 0; token < design->target->vocab_size; token++)
        head->round.spread[token] = NO_LOGIT;
    return (!design->token_list || load_token_list(head, error)) && load_matrices(head, on_layer, error);
}

static void drop_context(struct head_drafter *self)
{
    sequence_free(self->context);
    self->context = NULL;
}

static void unload(struct head *head)
{
    for (struct head_drafter *each = head->drafters; each; each = each->next) {
        drop_context(each);
        each->drafter.awake = false;
    }
    resident_unload(&head->weights);
}

/* The weights stay for as long as another text uses them. */
static void fall_asleep(struct drafter *drafter)
{
    struct head_drafter *self = (struct head_drafter *)drafter, *user = self->head->drafters;
    drop_context(self);
    drafter->seen = 0;
    while (user && !user->drafter.seen)
        user = user->next;
    if (!user)
        unload(self->head);
}

/* Passes */

static struct head_pass begin_pass(struct head_drafter *self, struct draft *draft, sl_error *error)
{
    struct head *head = self->head;
    struct model *model = head->weights.model;
    store_begin_pass(model->store);
    return (struct head_pass){{model->layout, model->config, model, model->device, error,
                               head->device_scratch, .host_scratch = head->host_scratch},
                              head->design,
                              &head->round,
                              self->request,
                              draft,
                              .context = self->context};
}

static bool end_pass(struct head_drafter *self, struct head_pass *p, bool ok)
{
    store_end_pass(p->pass.model->store);
    runs_free(&p->runs);
    resident_count_reads(&self->head->weights);
    return ok;
}

/* The context */

static uint64_t hash_to_mark(const struct head_drafter *self, const struct draft *draft)
{
    return XXH3_64bits(draft->text, (self->mark + 1) * sizeof *draft->text);
}

static bool can_rewind(const struct head_drafter *self, const struct draft *draft, uint32_t floor)
{
    const struct sequence *context = self->context;
    const struct kv_layout *kv = context->cache->layout;
    for (unsigned group = 0; group < kv->group_count; group++) {
        size_t needed =
            MIN(self->mark / PAGE_TOKENS, first_visible_page(&kv->groups[group], draft->length - 2));
        if (kv->groups[group].window && context->tables[group].first_page > needed)
            return false;
    }
    return self->mark + 2 <= draft->length && self->mark <= context->length && self->mark >= floor &&
           context->floor <= floor &&

           hash_to_mark(self, draft) == self->mark_hash;
}

static void meet_text(struct head_drafter *self, const struct draft *draft, uint32_t floor)
{
    if (self->context && !can_rewind(self, draft, floor))
        drop_context(self);
    if (self->context) {
        self->context->length = self->mark;
        sequence_trim_pages(self->context);
    }
    self->mark = (uint32_t)saturating_sub(draft->length, UNSTABLE_ENDING);
    self->mark_hash = hash_to_mark(self, draft);
}

static bool start_context(struct head_drafter *self, uint32_t floor, sl_error *error)
{
    drop_context(self);
    struct sequence *context = self->context =
        sequence_create(&self->head->weights.model->kv, NODE_LIMIT, error);
    bool ok = context != NULL;
    for (unsigned group = 0; ok && group < context->cache->layout->group_count; group++)
        while (ok && context->tables[group].entries.count < floor / PAGE_TOKENS)
            ok = sequence_append_page(context, group, NULL, error);
    if (ok)
        context->length = floor;
    else
        drop_context(self);
    return ok;
}

/* Lets go of what the window has passed, and reads the target's taps but for up to `arrears`. */
static bool catch_up(struct head_drafter *self, const struct draft *draft, uint32_t arrears, sl_error *error)
{
    const struct head_method *method = self->head->design->method;
    const struct draft_request *request = self->request;
    uint32_t floor = aux_hidden_floor(request->target), end = request->target->length - method->lag;
    if (!self->drafter.seen)
        meet_text(self, draft, floor);
    self->drafter.seen = request->target->length;
    if (!method->read)
        return true;
    if ((!self->context || self->context->length < floor) && !start_context(self, floor, error))
        return false;
    struct sequence *context = self->context;
    sequence_truncate(context, 0);
    context->floor = floor;
    for (unsigned group = 0; group < context->cache->layout->group_count; group++)
        if (!context->cache->layout->groups[group].window)
            sequence_release_pages(context, group, floor / PAGE_TOKENS);
    while (context->length + arrears < end) {
        if (request->on_layer && !request->on_layer->proceed(request->on_layer->context, 0, error))
            return false;
        uint32_t count = MIN(end - context->length, HEAD_ROWS);
        struct head_pass p = begin_pass(self, NULL, error);
        if (!end_pass(self, &p,
                      head_enter(&p, NULL, count) && method->read(&p, draft->text + context->length + 1)) ||
            !forward_commit(self->head->weights.model, context, (int32_t)count - 1, error))
            return false;
    }
    return true;
}

/* The drafter */

static void begin(struct drafter *drafter, const struct draft_request *request)
{
    ((struct head_drafter *)drafter)->request = request;
    drafter->seen = 0;
}

static bool wake(struct drafter *drafter, const struct draft *draft, sl_error *error)
{
    struct head_drafter *self = (struct head_drafter *)drafter;
    struct head *head = self->head;
    if (!drafter->awake && !load(head, self->request->on_layer, error)) {
        unload(head);
        return false;
    }
    for (struct head_drafter *each = head->drafters; each; each = each->next)
        each->drafter.awake = true;
    return catch_up(self, draft, USUAL_ARREARS, error);
}

/* A text that was resumed without taps has none until the target has run a token. Then it has no nodes. */
static bool open_round(struct head_drafter *self, struct draft *draft, sl_error *error)
{
    const struct sequence *target = self->request->target;
    for (size_t id = 0; id < DRAFT_NODE_LIMIT; id++)
        self->nodes[id] = NOT_RUN;
    self->node_count = aux_hidden_floor(target) < target->length ? 0 : NODE_LIMIT;
    if (self->node_count)
        return true;
    if (!catch_up(self, draft, 0, error))
        return false;
    struct head_pass p = begin_pass(self, draft, error);
    return end_pass(self, &p, p.design->method->open(&p));
}

static bool propose(struct drafter *drafter, struct draft *draft, const node_id *ids, uint32_t count,
                    sl_error *error)
{
    struct head_drafter *self = (struct head_drafter *)drafter;
    if (*ids == ROOT && !open_round(self, draft, error))
        return false;
    struct query queries[PROPOSAL_WIDTH];
    uint32_t asked = 0;
    for (const node_id *id = ids; id < ids + count && self->node_count < NODE_LIMIT; id++) {
        const struct draft_node *node = &draft->nodes[*id];
        int32_t parent = *id == ROOT ? COMMITTED : self->nodes[node->parent];
        if (parent == NOT_RUN || node->depth >= MIN(drafter->depth, draft->depth_limit))
            continue;
        queries[asked++] = (struct query){*id, node->token, node->depth, self->node_count, parent};
        self->nodes[*id] = (int16_t)self->node_count++;
    }
    if (!asked)
        return true;
    struct head_pass p = begin_pass(self, draft, error);
    return end_pass(self, &p, p.design->method->score(&p, queries, asked));
}

/* What is accepted is read from the target's taps in the next round. */
static bool accept_path(struct drafter *drafter, const struct draft *draft, node_id last, sl_error *error)
{
    (void)drafter, (void)draft, (void)last, (void)error;
    return true;
}

static void close_drafter(struct drafter *drafter)
{
    struct head_drafter *self = (struct head_drafter *)drafter, **link = &self->head->drafters;
    struct head *head = self->head;
    while (*link != self)
        link = &(*link)->next;
    *link = self->next;
    drop_context(self);
    free(self);
    if (head->drafters)
        return;
    unload(head);
    free(head);
}

static struct drafter *twin(struct drafter *drafter, sl_error *error);

static struct drafter *add_drafter(struct head *head, sl_error *error)
{
    const struct head_design *design = head->design;
    struct head_drafter *self = allocate(1, sizeof *self, error);
    if (!self)
        return NULL;
    *self = (struct head_drafter){{.awake = head->weights.model,
                                   .context = SIZE_MAX,
                                   .window = design->target->kv.aux_window,
                                   .depth = design->block ? design->block - design->shift : DRAFT_DEPTH_LIMIT,
                                   .stepwise = design->state_width,
                                   .begin = begin,
                                   .propose = propose,
                                   .accept = accept_path,
                                   .wake = wake,
                                   .sleep = fall_asleep,
                                   .clone = twin,
                                   .close = close_drafter},
                                  head,
                                  .next = head->drafters};
    head->drafters = self;
    return &self->drafter;
}

static struct drafter *twin(struct drafter *drafter, sl_error *error)
{
    return add_drafter(((struct head_drafter *)drafter)->head, error);
}

struct drafter *head_open(const struct head_design *design, struct drafter_env env, sl_error *error)
{
    struct head *head = allocate(1, sizeof *head, error);
    if (!head)
        return NULL;
    *head = (struct head){design, .weights = {&design->quantized, design->layout, .env = env}};
    struct drafter *drafter = add_drafter(head, error);
    if (!drafter)
        free(head);
    return drafter;
}
