/* Heads that run once for each guess: EAGLE-3, a model's own MTP layer and the Gemma 4 assistant. A step
 * joins a token's embedding with the state before it, and gives logits and the next state. The state before
 * the root is made from the target's taps, as are all those of the context. */
#include "kv/aux_hidden.h"
#include "spec/heads/binding.h"
#include "spec/heads/pass.h"

#include <math.h>
#include <stdio.h>

enum { CLUSTER_LIMIT = 1024 };

struct work {
    struct operand taps, joined;
    struct rows states;
};

static struct work take_scratch(struct head_pass *p, uint32_t count)
{
    uint32_t width = p->design->state_width;
    struct work work;
    work.taps = pass_operand(&p->pass, count, p->design->fusion.columns);
    work.joined = pass_operand(&p->pass, count, 2 * width);
    work.states = pass_rows(&p->pass, count, width);
    return work;
}

static void normalize_if(struct head_pass *p, struct rows rows, struct vector gain)
{
    if (gain.length)
        pass_rms_norm(&p->pass, rows, rows, gain);
}

static bool states_from_taps(struct head_pass *p, struct work *work, uint32_t first, struct rows states)
{
    const struct head_design *design = p->design;
    aux_hidden_read(p->request->target, first, design->fusion.rows ? work->taps.rows : states);
    if (!design->fusion.rows)
        return true;
    normalize_if(p, work->taps.rows, design->stepper.aux_norm);
    for (uint32_t i = 0; i < design->aux_layers.count; i++)
        normalize_if(p, rows_columns(work->taps.rows, i * states.width, states.width),
                     design->stepper.aux_layer_norms[i]);
    return head_project(p, &work->taps, &design->fusion, states);
}

/* Fills `hidden`, and makes `normed` ready for the first mixer. */
static bool join(struct head_pass *p, struct work *work, const sl_token *tokens)
{
    const struct stepper_weights *w = &p->design->stepper;
    struct pass *pass = &p->pass;
    uint32_t width = work->states.width;
    struct rows left = rows_columns(work->joined.rows, 0, width),
                right = rows_columns(work->joined.rows, width, width);
    if (!head_embed(p, tokens, left))
        return false;
    head_copy(p, right, work->states);
    normalize_if(p, left, w->token_norm);
    normalize_if(p, right, w->state_norm);
    if (!w->inward.rows) {
        head_copy(p, pass->hidden, w->normed_residual ? right : work->states);
        pass->normed = work->joined;
        return true;
    }
    if (!head_project(p, &work->joined, &w->inward, pass->hidden))
        return false;
    pass_norm_input(pass, pass->layout->layers->sublayers[MIXER].norm);
    return true;
}

/* With one layer, the context's keys and values need no attention. */
static bool read_context(struct head_pass *p, const sl_token *tokens)
{
    struct work work = take_scratch(p, p->pass.count);
    return states_from_taps(p, &work, p->context->length, work.states) && join(p, &work, tokens) &&
           attention_store_kv(&p->pass, p->pass.layout->layers);
}

static bool open_round(struct head_pass *p)
{
    struct work work = take_scratch(p, 1);
    return states_from_taps(p, &work, p->request->target->length - 1, rows_range(p->round->states, 0, 1));
}

/* Attention that took both halves of the join hands `normed` back at its usual width. */
static bool attend_to_join(struct pass *pass, const struct layer *layer)
{
    bool ok = attention_block.run(pass, layer);
    pass->normed.rows = rows_split(pass->normed.rows, pass->hidden.width);
    pass->normed = head_narrow(pass->normed, pass->count);
    return ok;
}

static bool feed_forward(struct pass *pass, const struct layer *layer)
{
    return layer->sublayers[FEED_FORWARD].block->run(pass, layer);
}

static bool step(struct head_pass *p, const struct query *queries)
{
    static const struct block twin_input[SUBLAYERS] = {{.run = attend_to_join}, {.run = feed_forward}};
    const struct stepper_weights *w = &p->design->stepper;
    struct pass *pass = &p->pass;
    struct work work = take_scratch(p, pass->count);
    sl_token tokens[PROPOSAL_WIDTH];
    for (uint32_t i = 0; i < pass->count; i++)
        tokens[i] = queries[i].token;
    head_recall_states(p, work.states, queries);
    if (!join(p, &work, tokens))
        return false;
    for (uint32_t i = 0; i < pass->config->layer_count; i++) {
        if (i)
            pass_norm_input(pass, pass->layout->layers[i].sublayers[MIXER].norm);
        if (!head_run_layer(p, &pass->layout->layers[i], w->inward.rows ? NULL : twin_input))
            return false;
    }
    pass_norm_input(pass, pass->layout->final_norm);
    struct rows states = head_states(p, queries, pass->count);
    if (w->outward.rows)
        return head_project(p, &pass->normed, &w->outward, states);
    head_copy(p, states, w->normed_state ? pass->normed.rows : pass->hidden);
    return true;
}

struct scores {
    struct rows rows; /* of all tokens, or of the clusters */
    struct listing listing;
};

static struct scores take_scores(struct head_pass *p, uint32_t count)
{
    const struct head_design *design = p->design;
    struct scores scores;
    scores.rows =
        pass_rows(&p->pass, count, design->shortlist ? design->stepper.clusters.rows : design->vocab_size);
    scores.listing = head_take_listing(p, p->pass.config->hidden_size);
    return scores;
}

static bool tell_by_clusters(struct head_pass *p, const struct query *query, struct scores scores,
                             uint32_t row)
{
    uint32_t count = p->design->stepper.best_clusters, members = p->design->shortlist / count;
    sl_token clusters[CLUSTER_LIMIT], *tokens = p->round->shortlists;
    head_find_best(p, rows_range(scores.rows, row, 1), clusters, count);
    for (uint32_t i = 0; i < p->design->shortlist; i++)
        tokens[i] = p->round->token_list[(uint32_t)clusters[i / members] * members + i % members];
    if (!head_score_listed(p, scores.listing, NULL, tokens, rows_range(p->pass.normed.rows, row, 1)))
        return false;
    head_tell(p, query, scores.listing.scores, tokens, NAN);
    return true;
}

static bool step_and_tell(struct head_pass *p, const struct query *queries)
{
    const struct head_design *design = p->design;
    struct scores scores = take_scores(p, p->pass.count);
    if (!step(p, queries) ||
        !(design->shortlist ? head_project(p, &p->pass.normed, &design->stepper.clusters, scores.rows)
                            : head_logits(p, &p->pass.normed, scores.rows)))
        return false;
    for (uint32_t i = 0; i < p->pass.count; i++)
        if (!design->shortlist)
            head_tell(p, &queries[i], rows_range(scores.rows, i, 1), NULL, NAN);
        else if (!tell_by_clusters(p, &queries[i], scores, i))
            return false;
    return true;
}

static bool score(struct head_pass *p, const struct query *queries, uint32_t count)
{
    int32_t parents[PROPOSAL_WIDTH];
    for (uint32_t i = 0; i < count; i++)
        parents[i] = queries[i].parent;
    return head_enter(p, parents, count) && step_and_tell(p, queries);
}

/* Every row stands at the root's place in the target's sequence, and sees what of that is in memory. */
static bool score_in_target(struct head_pass *p, const struct query *queries, uint32_t count)
{
    struct sequence view = *p->request->target;
    view.tentative.items = &(struct tentative_row){COMMITTED, view.length};
    view.horizon = view.length;
    for (const struct page_table *table = view.tables; table < view.tables + CACHE_GROUP_LIMIT; table++)
        if (table->first_resident > table->first_page)
            view.floor = MAX(view.floor, (uint32_t)table->first_resident * PAGE_TOKENS);
    if (view.floor >= view.horizon)
        return true;
    struct run runs[PROPOSAL_WIDTH];
    for (uint32_t i = 0; i < count; i++)
        runs[i] = (struct run){&view, i, 1, .parent = COMMITTED};
    p->pass.runs = runs;
    p->pass.count = p->pass.run_count = count;
    forward_prepare(&p->pass);
    bool ok = step_and_tell(p, queries);
    p->pass.runs = NULL;
    return ok;
}

static void measure(struct head_pass *p)
{
    take_scratch(p, HEAD_ROWS);
    take_scores(p, PROPOSAL_WIDTH);
}

/* A row of context pairs a state with the token after it, so the last state is left for the root. */
static const struct head_method stepping = {1, measure, read_context, open_round, score};
static const struct head_method borrowing = {0, measure, NULL, open_round, score_in_target};

void eagle_bind(struct binding *b)
{
    struct head_design *design = b->design;
    struct stepper_weights *w = &design->stepper;
    uint32_t width = b->config->hidden_size, taps = design->aux_layers.count;
    design->mode = "eagle";
    design->method = &stepping;
    design->state_width = width;
    if (binding_flag(b, "norm_before_fc", false))
        w->aux_norm = binding_norm(b, "input_norm", taps * width);
    for (uint32_t i = 0; i < taps && binding_flag(b, "fc_norm", false); i++) {
        char name[NAME_LIMIT];
        snprintf(name, sizeof name, "fc_norm.%u", i);
        w->aux_layer_norms[i] = binding_norm(b, name, width);
    }
    design->fusion = binding_matrix(b, "fc", width, taps * width);
    binding_embedding(b);
    b->config->layers->attention.double_width_input = true;
    binding_layers(b, "norm");
    w->token_norm = design->layout->layers->sublayers[MIXER].norm;
    w->state_norm = binding_norm(b, "layers.0.hidden_norm", width);
    binding_output(b);
}

/* The next two read the target's last state, and embed tokens as it does. */
static void follow_target(struct binding *b, const struct head_method *method)
{
    const struct model_config *target = &b->target->config;
    b->design->mode = "mtp";
    b->design->method = method;
    b->design->state_width = target->hidden_size;
    b->design->aux_layers = (struct aux_layers){1, .depths = {target->layer_count}};
    b->config->embedding_scale = target->embedding_scale;
}

void mtp_bind(struct binding *b)
{
    struct stepper_weights *w = &b->design->stepper;
    struct model_config *cfg = b->config;
    const struct model_config *target = &b->target->config;
    /* The MTP layer is like the model's last layer of full attention. */
    int like = config_kv_owner(target, target->layer_count, false);
    if (like < 0 || target->layers[like].blocks[MIXER] != BLOCK_ATTENTION ||
        target->layers[like].blocks[FEED_FORWARD] == BLOCK_NONE || target->per_layer_embed_size ||
        target->normed_embedding) {
        settings_unsupported(&b->settings, "an MTP layer in a model of this family");
        return;
    }
    *cfg = *target;
    cfg->layer_count = 1;
    cfg->layers = allocate(1, sizeof *cfg->layers, b->binder.error);
    if (!cfg->layers) {
        b->binder.failed = true;
        return;
    }
    *cfg->layers = target->layers[like];
    follow_target(b, &stepping);
    w->normed_state = true;
    w->token_norm = binding_norm(b, "pre_fc_norm_embedding|blk.0.nextn.enorm", cfg->hidden_size);
    w->state_norm = binding_norm(b, "pre_fc_norm_hidden|blk.0.nextn.hnorm", cfg->hidden_size);
    w->inward = binding_matrix(b, "fc|blk.0.nextn.eh_proj", cfg->hidden_size, 2 * cfg->hidden_size);
    binding_layers(b, "norm|blk.0.nextn.shared_head_norm");
    binding_output(b);
}

static void borrow_kv(struct binding *b)
{
    const struct model_config *target = &b->target->config;
    struct model_config *cfg = b->config;
    for (uint32_t i = 0; i < cfg->layer_count; i++) {
        struct attention_config *own = &cfg->layers[i].attention;
        int owner = config_kv_owner(target, target->layer_count, own->window != 0);
        const struct attention_config *lent = owner < 0 ? NULL : &target->layers[owner].attention;
        own->shares_kv = own->non_causal = true;
        if (lent && !lent->kv_lora_rank && own->kv_heads == lent->kv_heads && own->head_dim == lent->head_dim)
            own->window = MIN(own->window, lent->window);
        else
            binding_mismatch(b, "the model has no keys and values of the shape that its %s layers read",
                             own->window ? "sliding" : "full");
    }
}

static void bind_clusters(struct binding *b)
{
    struct head_design *design = b->design;
    struct stepper_weights *w = &design->stepper;
    uint32_t clusters = binding_count(b, "num_centroids", 2048, design->vocab_size);
    if (design->vocab_size % clusters)
        settings_damaged(&b->settings, "%u centroids do not divide the vocabulary", clusters);
    w->best_clusters = binding_count(b, "centroid_intermediate_top_k", 32, MIN(clusters, CLUSTER_LIMIT));
    w->clusters = binding_matrix(b, "masked_embedding.centroids", clusters, b->config->hidden_size);
    design->token_list = binding_integers(b, "masked_embedding.token_ordering", design->vocab_size);
    design->shortlist = design->vocab_size / clusters * w->best_clusters;
    design->table_bytes += head_matrix_bytes(&design->layout->output);
}

void assistant_bind(struct binding *b)
{
    struct head_design *design = b->design;
    struct model_config *cfg = b->config;
    follow_target(b, &borrowing);
    borrow_kv(b);
    cfg->logit_softcap = 0;
    design->stepper.inward = binding_matrix(b, "pre_projection", cfg->hidden_size, 2 * design->state_width);
    binding_layers(b, "norm");
    design->stepper.outward = binding_matrix(b, "post_projection", design->state_width, cfg->hidden_size);
    design->vocab_size = b->target->vocab_size;
    binding_find(b, "embed_tokens");
    design->output = binding_find(b, "lm_head|embed_tokens");
    design->layout->output = binding_matrix(b, "lm_head|embed_tokens", design->vocab_size, cfg->hidden_size);
    if (binding_flag(b, "use_ordered_embeddings", false))
        bind_clusters(b);
}
