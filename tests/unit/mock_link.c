#include "mock_link.h"

#include "base/arith.h"
#include "support.h"

#include <string.h>

static void pin(struct link *link, void *memory, uint64_t bytes)
{
    (void)memory, (void)bytes;
    ((struct mock_link *)link)->pins++;
}

static void unpin(struct link *link, void *memory)
{
    (void)memory;
    ((struct mock_link *)link)->pins--;
}

static void send_later(struct link *link, buffer *to, const void *from, uint64_t bytes)
{
    struct mock_link *mock = (struct mock_link *)link;
    assert_true(mock->count - mock->done < COUNT_OF(mock->copies));
    size_t i = mock->count++ % COUNT_OF(mock->copies);
    mock->copies[i].to = to;
    mock->copies[i].from = from;
    mock->copies[i].bytes = bytes;
}

static void retrieve_later(struct link *link, void *to, const buffer *from, uint64_t bytes)
{
    send_later(link, to, from, bytes);
}

static fence mark(struct link *link)
{
    return ((struct mock_link *)link)->count;
}

static bool passed(struct link *link, fence wanted)
{
    struct mock_link *mock = (struct mock_link *)link;
    for (; mock->done < mock->count && random_next(&mock->seed) % 4 == 0; mock->done++) {
        size_t i = mock->done % COUNT_OF(mock->copies);
        memcpy(mock->copies[i].to, mock->copies[i].from, mock->copies[i].bytes);
    }
    return mock->done >= wanted;
}

void mock_link_init(struct mock_link *mock)
{
    *mock = (struct mock_link){.link = {pin, unpin, send_later, retrieve_later, mark, passed}};
}
