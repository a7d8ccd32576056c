/* Adds a pass's rows to their sequences, and groups them into the runs that attention and recurrences take.
 */
#pragma once

#include "model/forward.h"

/* Rows that follow one another in the pass and in one sequence. */
struct run {
    struct sequence *sequence;
    uint32_t row, count;
    int32_t node, parent;  /* of the first row */
    int32_t working_after; /* what the sequence's working state holds when the run's turn comes */
    uint32_t *tree_slots;  /* the slots of its tentative path; NULL if each is at its position */
};

struct runs ARRAY_OF(struct run);

bool runs_add(struct runs *runs, const struct row *rows, uint32_t count, sl_error *error);

/* Takes the rows out of their sequences again, also after runs_add has failed. */
void runs_undo(const struct runs *runs);
void runs_free(struct runs *runs);
