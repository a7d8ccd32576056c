/* A head as a drafter. Each text that it drafts for has a KV cache of its own, its context, and all share the
 * weights. */
#include "base/file.h"
#include "kv/aux_hidden.h"
#include "kv/sequence.h"
#include "spec/heads/pass.h"

#include <stdlib.h>
#include <xxhash.h>

enum {
    /* Up to this many tokens of context are left for the round's first proposal, and are timed with it. */
    USUAL_BACKLOG = 32,
    /* The next prompt of a conversation may not repeat the very end of this one. */
    UNSTABLE_ENDING = 32,
};

struct head_shared {
    const struct head_design *head;
    struct resident weights;
    struct head_round round;
    struct scratch device_scratch, host_scratch; /* the model's scratch, less what `round` takes */
    struct head_drafter *drafters;
};

struct head_drafter {
    struct drafter drafter;
    struct head_shared *shared;
    struct head_drafter *next;
    const struct draft_request *request;

    /* The context outlasts its text. It is kept up to `mark` if the next text starts with the same tokens. */
    struct sequence *context;
    uint32_t mark;
    uint64_t mark_hash;

    int16_t indices[DRAFT_NODE_LIMIT]; /* each draft node's number among those expanded, or NOT_RUN */
    int32_t node_count;
};

/* Memory */

static struct head_round take_round(struct pass *pass, const struct head_design *head)
{
    uint32_t depths = head->block_size - head->first_row, vocab_size = head->target->vocab_size;
    struct head_round round = {0};
    round.hidden = pass_rows(pass, depths, pass->config->hidden_size);
    round.logits = pass_rows(pass, depths, head->vocab_size);
    round.extras = pass_rows(pass, depths, head->extra_width);
    round.states = pass_rows(pass, HEAD_NODE_LIMIT + 1, head->state_width);
    round.shortlist_rows = pass_rows(pass, head->shortlist, head->shortlist_width);
    round.shortlist_scores = pass_rows(pass, 1, head->shortlist);
    round.shortlists = pass_host(pass, (uint64_t)MAX(depths, 1) * head->shortlist, sizeof(sl_token));
    round.token_list = pass_host(pass, head->token_list ? head->vocab_size : 0, sizeof(sl_token));
    round.row = pass_host(pass, MAX(vocab_size, pass->config->hidden_size), sizeof(float));
    round.full_logits = pass_host(pass, vocab_size, sizeof(float));
    return round;
}

static struct pass measure(const struct head_design *head)
{
    struct head_pass p = {forward_measure(head->layout, HEAD_ROWS, 0), .head = head};
    p.pass.device_scratch.used = p.pass.device_scratch.peak;
    p.pass.host_scratch.used = p.pass.host_scratch.peak;
    take_round(&p.pass, head);
    head->method->measure(&p);
    return p.pass;
}

uint64_t head_bytes(const struct head_design *head)
{
    struct pass needs = measure(head);
    return resident_bytes(head->layout) + ledger_cost(needs.device_scratch.peak) +
           ledger_cost(needs.host_scratch.peak);
}

uint64_t head_host_bytes(const struct head_design *head)
{
    return ledger_cost(measure(head).host_scratch.peak);
}

uint64_t head_text_bytes(const struct head_design *head, uint32_t tokens, uint32_t rows)
{
    uint32_t held = MIN(tokens, head->target->kv.aux_window + PAGE_TOKENS);
    return aux_hidden_bytes(&head->target->kv, tokens, rows) +
           (head->method->read ? sequence_bytes(&head->layout->kv, held, HEAD_NODE_LIMIT, HEAD_NODE_LIMIT)
                               : 0);
}

/* Loading */

static bool load_token_list(struct head_shared *shared, sl_error *error)
{
    enum { CHUNK = 1024 };
    const struct head_design *head = shared->head;
    const struct tensor *tensor = head->token_list;
    const struct catalog_file *file = &head->view.files[tensor->file];
    uint64_t chunk[CHUNK];
    for (uint32_t i = 0; i < head->vocab_size; i++) {
        if (i % CHUNK == 0 && !file_read_at(file->fd, file->path, tensor->offset + i * sizeof *chunk, chunk,
                                            MIN(head->vocab_size - i, CHUNK) * sizeof *chunk, error))
            return false;
        uint64_t token = chunk[i % CHUNK] + (head->list_of_offsets ? i : 0);
        if (token >= head->target->vocab_size)
            return FAIL(error, SL_ERROR_FORMAT,
                        "%s: %s names a token that the model lacks; download the drafter again", file->path,
                        tensor->name);
        shared->round.token_list[i] = (sl_token)token;
    }
    return true;
}

/* Loads all the matrices now, so that no proposal's time includes it. */
static bool load_matrices(struct head_shared *shared, const struct layer_callback *on_layer, sl_error *error)
{
    for (uint32_t slab = 0; slab < shared->head->layout->weight_index.slabs.count; slab++) {
        struct slab_data data;
        if ((on_layer && !on_layer->proceed(on_layer->context, 0, error)) ||
            !store_take(shared->weights.model->store, slab, true, &data, error))
            return false;
    }
    return true;
}

static bool load(struct head_shared *shared, const struct layer_callback *on_layer, sl_error *error)
{
    const struct head_design *head = shared->head;
    struct pass pass = measure(head);
    if (!resident_load(&shared->weights, error) ||
        !model_fit_scratch(shared->weights.model, pass.device_scratch.peak, pass.host_scratch.peak, error))
        return false;
    pass.device_scratch = shared->weights.model->device_scratch;
    pass.host_scratch = shared->weights.model->host_scratch;
    shared->round = take_round(&pass, head);
    shared->device_scratch = pass.device_scratch;
    shared->host_scratch = pass.host_scratch;
    for (uint32_t token = 0; token < head->target->vocab_size; token++)
        shared->round.full_logits[token] = NO_LOGIT;
    return (!head->token_list || load_token_list(shared, error)) && load_matrices(shared, on_layer, error);
}

static void drop_context(struct head_drafter *self)
{
    sequence_free(self->context);
    self->context = NULL;
}

static void unload(struct head_shared *shared)
{
    for (struct head_drafter *each = shared->drafters; each; each = each->next) {
        drop_context(each);
        each->drafter.awake = false;
    }
    resident_unload(&shared->weights);
}

/* The weights stay for as long as another text uses them. */
static void release(struct drafter *drafter)
{
    struct head_drafter *self = (struct head_drafter *)drafter, *user = self->shared->drafters;
    drop_context(self);
    drafter->seen = 0;
    while (user && !user->drafter.seen)
        user = user->next;
    if (!user)
        unload(self->shared);
}

/* Passes */

static struct head_pass begin_pass(struct head_drafter *self, struct draft *draft, sl_error *error)
{
    struct head_shared *shared = self->shared;
    struct model *model = shared->weights.model;
    store_begin_pass(model->store);
    return (struct head_pass){.pass = {.layout = model->layout,
                                       .config = model->config,
                                       .model = model,
                                       .device = model->device,
                                       .error = error,
                                       .device_scratch = shared->device_scratch,
                                       .host_scratch = shared->host_scratch},
                              .head = shared->head,
                              .round = &shared->round,
                              .request = self->request,
                              .draft = draft,
                              .context = self->context};
}

static bool end_pass(struct head_drafter *self, struct head_pass *p, bool ok)
{
    store_end_pass(p->pass.model->store);
    runs_free(&p->runs);
    resident_count_reads(&self->shared->weights);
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
           context->floor <= floor && hash_to_mark(self, draft) == self->mark_hash;
}

static void reuse_context(struct head_drafter *self, const struct draft *draft, uint32_t floor)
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
    self->context = sequence_create(&self->shared->weights.model->kv, HEAD_NODE_LIMIT, error);
    struct sequence *context = self->context;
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

/* Drops the context that the window has passed, and reads the target's hidden states until at most `backlog`
 * tokens are left. */
static bool catch_up(struct head_drafter *self, const struct draft *draft, uint32_t backlog, sl_error *error)
{
    const struct head_method *method = self->shared->head->method;
    const struct draft_request *request = self->request;
    uint32_t floor = aux_hidden_floor(request->target), end = request->target->length - method->lag;
    if (!self->drafter.seen)
        reuse_context(self, draft, floor);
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
    while (context->length + backlog < end) {
        if (request->on_layer && !request->on_layer->proceed(request->on_layer->context, 0, error))
            return false;
        uint32_t count = MIN(end - context->length, HEAD_ROWS);
        struct head_pass p = begin_pass(self, NULL, error);
        bool ok = head_add_rows(&p, NULL, count) && method->read(&p, draft->text + context->length + 1);
        if (!end_pass(self, &p, ok) ||
            !forward_commit(self->shared->weights.model, context, (int32_t)count - 1, error))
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
    struct head_shared *shared = self->shared;
    if (!drafter->awake && !load(shared, self->request->on_layer, error)) {
        unload(shared);
        return false;
    }
    for (struct head_drafter *each = shared->drafters; each; each = each->next)
        each->drafter.awake = true;
    return catch_up(self, draft, USUAL_BACKLOG, error);
}

/* A text that was resumed without auxiliary hidden states has none until the target has run a token. Such a
 * round starts with a full count of nodes, so that it expands none. */
static bool open_round(struct head_drafter *self, struct draft *draft, sl_error *error)
{
    const struct sequence *target = self->request->target;
    for (size_t id = 0; id < DRAFT_NODE_LIMIT; id++)
        self->indices[id] = NOT_RUN;
    self->node_count = aux_hidden_floor(target) < target->length ? 0 : HEAD_NODE_LIMIT;
    if (self->node_count)
        return true;
    if (!catch_up(self, draft, 0, error))
        return false;
    struct head_pass p = begin_pass(self, draft, error);
    return end_pass(self, &p, p.head->method->open(&p));
}

static bool propose(struct drafter *drafter, struct draft *draft, const node_id *ids, uint32_t count,
                    sl_error *error)
{
    struct head_drafter *self = (struct head_drafter *)drafter;
    if (*ids == ROOT && !open_round(self, draft, error))
        return false;
    struct head_node nodes[PROPOSAL_WIDTH];
    uint32_t taken = 0;
    for (const node_id *id = ids; id < ids + count && self->node_count < HEAD_NODE_LIMIT; id++) {
        const struct draft_node *node = &draft->nodes[*id];
        int32_t parent = *id == ROOT ? COMMITTED : self->indices[node->parent];
        if (parent == NOT_RUN || node->depth >= MIN(drafter->depth, draft->depth_limit))
            continue;
        nodes[taken++] = (struct head_node){.id = *id,
                                            .token = node->token,
                                            .depth = node->depth,
                                            .index = self->node_count,
                                            .parent = parent};
        self->indices[*id] = (int16_t)self->node_count++;
    }
    if (!taken)
        return true;
    struct head_pass p = begin_pass(self, draft, error);
    return end_pass(self, &p, p.head->method->score(&p, nodes, taken));
}

/* Nothing to do: the next round reads the accepted tokens from the target's hidden states. */
static bool accept_path(struct drafter *drafter, const struct draft *draft, node_id last, sl_error *error)
{
    (void)drafter, (void)draft, (void)last, (void)error;
    return true;
}

static void close_drafter(struct drafter *drafter)
{
    struct head_drafter *self = (struct head_drafter *)drafter, **link = &self->shared->drafters;
    struct head_shared *shared = self->shared;
    while (*link != self)
        link = &(*link)->next;
    *link = self->next;
    drop_context(self);
    free(self);
    if (shared->drafters)
        return;
    unload(shared);
    free(shared);
}

static struct drafter *clone_drafter(struct drafter *drafter, sl_error *error);

static struct drafter *add_drafter(struct head_shared *shared, sl_error *error)
{
    const struct head_design *head = shared->head;
    struct head_drafter *self = allocate(1, sizeof *self, error);
    if (!self)
        return NULL;
    *self = (struct head_drafter){
        {.awake = shared->weights.model,
         .context = SIZE_MAX,
         .window = head->target->kv.aux_window,
         .depth = head->block_size ? head->block_size - head->first_row : DRAFT_DEPTH_LIMIT,
         .stepwise = head->state_width,
         .begin = begin,
         .propose = propose,
         .accept = accept_path,
         .wake = wake,
         .sleep = release,
         .clone = clone_drafter,
         .close = close_drafter},
        shared,
        .next = shared->drafters};
    shared->drafters = self;
    return &self->drafter;
}

static struct drafter *clone_drafter(struct drafter *drafter, sl_error *error)
{
    return add_drafter(((struct head_drafter *)drafter)->shared, error);
}

struct drafter *head_open(const struct head_design *head, struct drafter_env env, sl_error *error)
{
    struct head_shared *shared = allocate(1, sizeof *shared, error);
    if (!shared)
        return NULL;
    *shared =
        (struct head_shared){head, .weights = {.view = &head->quantized, .layout = head->layout, .env = env}};
    struct drafter *drafter = add_drafter(shared, error);
    if (!drafter)
        free(shared);
    return drafter;
}
