/* draft_rounds MODEL HEAD WINDOW THRESHOLD PROMPT_LENGTH ACCEPTED... writes a head's logits for a known text.
 *
 * A HEAD of "-" is the model's own MTP layer. Standard input has the text's tokens. The model reads the
 * prompt, and each ACCEPTED is then a round. Its draft is a tree: the text's next tokens, each with a wrong
 * sibling, which is the next token in the vocabulary. The head expands them all, the model verifies
 * them, and so many are accepted.
 *
 * For each node that the head expands, standard output gets three 32-bit integers and then the logits,
 * as floats: the position of the round's root, the node's depth, and its token. */
#include "spec/heads/head.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { TEXT_LIMIT = 1 << 16, DEPTH = 16, CHUNK_ROWS = 50 };

static sl_error error;
static struct model *model;
static sl_token text[TEXT_LIMIT + DEPTH];
static struct draft draft;

static void require(bool ok)
{
    if (ok)
        return;
    fprintf(stderr, "%s\n", error.message);
    exit(1);
}

static uint32_t write_logits(void *context, const struct draft *d, node_id id, const float *logits,
                             uint32_t vocab_size, struct scored_token *options, uint32_t wanted)
{
    (void)context, (void)options, (void)wanted;
    const int32_t label[] = {(int32_t)d->length - 1, d->nodes[id].depth, d->nodes[id].token};
    fwrite(label, sizeof label, 1, stdout);
    fwrite(logits, sizeof *logits, vocab_size, stdout);
    return 0;
}

static void read_prompt(struct sequence *sequence, uint32_t length)
{
    while (sequence->length < length) {
        struct row rows[CHUNK_ROWS];
        uint32_t count = MIN(length - sequence->length, CHUNK_ROWS);
        for (uint32_t i = 0; i < count; i++)
            rows[i] = (struct row){sequence, text[sequence->length + i], (int32_t)i - 1, false};
        require(forward(model, rows, count, NULL, &error) &&
                forward_commit(model, sequence, (int32_t)count - 1, &error));
    }
}

/* The wrong sibling comes first, so that the path is never in place. */
static void play_round(struct sequence *sequence, struct drafter *drafter, uint32_t accepted)
{
    draft_begin(&draft, text, sequence->length + 1, DEPTH);
    require(drafter->wake(drafter, &draft, &error) &&
            drafter->propose(drafter, &draft, &(node_id){ROOT}, 1, &error));
    struct row rows[1 + 2 * DEPTH] = {{sequence, text[sequence->length], COMMITTED, true}};
    for (uint32_t depth = 1; depth <= DEPTH; depth++) {
        node_id parent = (node_id)(2 * depth - 2), ids[2];
        for (uint32_t right = 0; right < 2; right++) {
            sl_token token = (text[sequence->length + depth] + !right) % (sl_token)model->layout->vocab_size;
            ids[right] = draft_offer(&draft, parent, token, ORIGIN_NGRAM, (struct draft_features){0});
            rows[ids[right]] = (struct row){sequence, token, parent, true};
        }
        require(drafter->propose(drafter, &draft, ids, 2, &error));
    }
    node_id last = (node_id)(2 * MIN(accepted, DEPTH));
    require(forward(model, rows, COUNT_OF(rows), NULL, &error) &&
            drafter->accept(drafter, &draft, last, &error) && forward_commit(model, sequence, last, &error));
}

int main(int count, char **arguments)
{
    if (count < 6)
        return 2;
    char word[16];
    for (size_t i = 0; i < TEXT_LIMIT && scanf("%15s", word) == 1; i++)
        text[i] = (sl_token)strtol(word, NULL, 10);

    bool built_in = strcmp(arguments[2], "-") == 0;
    struct catalog *files = catalog_open(arguments[1], &error);
    struct catalog *head_files = built_in ? NULL : catalog_open(arguments[2], &error);
    require(files && (built_in || head_files));
    struct model_layout *layout = layout_create(files, &error);
    require(layout);
    struct head_options options = {(uint32_t)strtoul(arguments[3], NULL, 10), strtof(arguments[4], NULL)};
    struct head_design *head = head_design(head_files, layout, options, &error);
    require(head);

    struct ledger ledger = {.budget = 64 * GIB};
    uint64_t bytes_read = 0;
    struct device *device = cpu_open(NULL, 1, &ledger, &error);
    struct source *disk = reader_open(files->files, files->file_count, (struct reader_options){0}, &error);
    require(device && disk);
    model = model_open(layout, disk, device, &ledger, &error);
    require(model);
    struct sequence *sequence = sequence_create(&model->kv, 1 + 2 * DEPTH, &error);
    struct drafter *drafter =
        head_open(head, (struct drafter_env){device, &ledger, .bytes_read = &bytes_read}, &error);
    require(sequence && drafter);

    struct draft_request request = {.model = model, .target = sequence, .rank = write_logits};
    drafter->begin(drafter, &request);
    read_prompt(sequence, (uint32_t)strtoul(arguments[5], NULL, 10));
    for (int i = 6; i < count; i++)
        play_round(sequence, drafter, (uint32_t)strtoul(arguments[i], NULL, 10));

    drafter->close(drafter);
    sequence_free(sequence);
    model_close(model);
    disk->close(disk);
    device->close(device);
    head_design_free(head);
    layout_free(layout);
    catalog_close(head_files);
    catalog_close(files);
    return ledger.used != 0;
}
