/* DFlash 2 keeps each row's best few tokens, and adds to their logits how well each follows the guess before.
 */
#include "spec/heads/binding.h"
#include "spec/heads/pass.h"

#include <math.h>

enum { RANK_LIMIT = 1 << 14, SHORTLIST_LIMIT = 256 };

/* A row's notes are a projection of its hidden state, and then the logits of its shortlist. */
static bool list_candidates(struct head_pass *p)
{
    const struct matrix *projection = &p->design->selector.projection;
    struct round *round = p->round;
    uint32_t count = p->design->shortlist;
    for (uint32_t row = 0; row < round->logits.count; row++) {
        sl_token *tokens = round->shortlists + row * count;
        float logits[SHORTLIST_LIMIT];
        head_find_best(p, rows_range(round->logits, row, 1), tokens, count);
        for (uint32_t i = 0; i < count; i++)
            logits[i] = round->row[tokens[i]];
        p->pass.device->write(p->pass.device,
                              rows_columns(rows_range(round->notes, row, 1), projection->rows, count).data,
                              logits, count * sizeof *logits);
    }
    return head_project(p, &(struct operand){round->hidden, p->pass.normed.workspace, 0}, projection,
                        rows_columns(round->notes, 0, projection->rows));
}

struct work {
    struct rows predecessors;
    struct listing listing;
};

static struct work take_scratch(struct head_pass *p, uint32_t count)
{
    uint32_t rank = p->design->selector.projection.rows;
    struct work work;
    work.predecessors = pass_rows(&p->pass, count, rank);
    work.listing = head_take_listing(p, rank);
    return work;
}

static void measure(struct head_pass *p)
{
    take_scratch(p, PROPOSAL_WIDTH);
}

static bool score(struct head_pass *p, const struct query *queries, uint32_t count)
{
    const struct selector_weights *w = &p->design->selector;
    struct device *device = p->pass.device;
    struct work work = take_scratch(p, count);
    uint32_t rank = w->projection.rows, listed = p->design->shortlist;
    if (!head_look_up_queries(p, &w->predecessors, queries, work.predecessors))
        return false;
    for (uint32_t i = 0; i < count; i++) {
        struct rows row = rows_range(work.predecessors, i, 1),
                    notes = rows_range(p->round->notes, queries[i].depth, 1);
        const sl_token *tokens = p->round->shortlists + queries[i].depth * listed;
        device->modulate(device, row, row, rows_columns(notes, 0, rank), NULL);
        if (!head_score_listed(p, work.listing, &w->successors, tokens, row))
            return false;
        device->add(device, work.listing.scores, rows_columns(notes, rank, listed), 1);
        head_tell(p, &queries[i], work.listing.scores, tokens, NAN);
    }
    return true;
}

void selector_bind(struct binding *b)
{
    static const struct scorer scorer = {measure, .after_block = list_candidates, .score = score};
    struct head_design *design = b->design;
    struct selector_weights *w = &design->selector;
    uint32_t rank = binding_count(b, "selector_rank", 0, RANK_LIMIT);
    if (!rank)
        return;
    design->scorer = &scorer;
    design->shortlist =
        binding_count(b, "selector_top_k", REQUIRED, MIN(SHORTLIST_LIMIT, design->vocab_size));
    design->note_width = rank + design->shortlist;
    w->projection = binding_matrix(b, "candidate_selector.hidden_projection|selector_hidden", rank,
                                   b->config->hidden_size);
    w->predecessors = binding_table(b, "candidate_selector.predecessor_codebook|selector_predecessor", rank);
    w->successors = binding_table(b, "candidate_selector.successor_codebook|selector_successor", rank);
}
