#include "mock_link.h"

#include "base/arith.h"
#include "support.h"

#include <string.h>

static void pin(struct copy_queue *copies, void *memory, uint64_t bytes)
{
    (void)memory, (void)bytes;
    ((struct mock_link *)copies)->pins++;
}

static void unpin(struct copy_queue *copies, void *memory)
{
    (void)memory;
    ((struct mock_link *)copies)->pins--;
}

static void send_later(struct copy_queue *copies, buffer *to, const void *from, uint64_t bytes)
{
    struct mock_link *mock = (struct mock_link *)copies;
    assert_true(mock->count - mock->done < COUNT_OF(mock->transfers));
    size_t i = mock->count++ % COUNT_OF(mock->transfers);
    mock->transfers[i].to = to;
    mock->transfers[i].from = from;
    mock->transfers[i].bytes = bytes;
}

static void retrieve_later(struct copy_queue *copies, void *to, const buffer *from, uint64_t bytes)
{
    send_later(copies, to, from, bytes);
}

static fence mark(struct copy_queue *copies)
{
    return ((struct mock_link *)copies)->count;
}

static bool passed(struct copy_queue *copies, fence wanted)
{
    struct mock_link *mock = (struct mock_link *)copies;
    for (; mock->done < mock->count && random_next(&mock->seed) % 4 == 0; mock->done++) {
        size_t i = mock->done % COUNT_OF(mock->transfers);
        memcpy(mock->transfers[i].to, mock->transfers[i].from, mock->transfers[i].bytes);
    }
    return mock->done >= wanted;
}

void mock_link_init(struct mock_link *mock)
{
    *mock = (struct mock_link){.copies = {pin, unpin, send_later, retrieve_later, mark, passed}};
}
