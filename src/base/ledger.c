#include "base/ledger.h"

#include "base/arith.h"
#include "base/error.h"
#include "base/os/os.h"

#include <inttypes.h>
#include <unistd.h>

static bool reclaim_room(struct ledger *ledger, uint64_t bytes)
{
    if (bytes > ledger_room(ledger) && ledger->reclaim)
        ledger->reclaim(ledger->reclaim_context, bytes - ledger_room(ledger));
    return bytes <= ledger_room(ledger);
}

void ledger_withhold(struct ledger *ledger, uint64_t bytes)
{
    while (!reclaim_room(ledger, ledger_room(ledger) + bytes))
        bytes /= 2;
    ledger->withheld += ledger_room(ledger);
    ledger->used = ledger->budget;
}

void ledger_restore(struct ledger *ledger, uint64_t bytes)
{
    bytes = MIN(bytes, ledger->withheld);
    ledger->withheld -= bytes;
    ledger->used -= bytes;
}

static bool find_room(struct ledger *ledger, uint64_t bytes)
{
    while (!reclaim_room(ledger, bytes)) {
        if (ledger->withheld)
            ledger_restore(ledger, bytes - ledger_room(ledger));
        else if (!evict_one(ledger->evictor))
            return false;
    }
    return true;
}

bool ledger_charge(struct ledger *ledger, uint64_t bytes, sl_error *error)
{
    if (!find_room(ledger, bytes))
        return FAIL(error, SL_ERROR_BUDGET, "the %sbudget of %s has no room for %s more; raise %s",
                    ledger->is_gpu ? "GPU " : "", size_text(ledger->budget).text, size_text(bytes).text,
                    ledger->is_gpu ? "--gpu-budget" : "the budget");
    ledger->used += bytes;
    return true;
}

void ledger_credit(struct ledger *ledger, uint64_t bytes)
{
    ledger->used -= bytes;
}

uint64_t ledger_cost(uint64_t bytes)
{
    uint64_t pages = round_up(bytes, (uint64_t)sysconf(_SC_PAGESIZE));
    return pages + pages / 512; /* an 8-byte page table entry for each 4 KiB */
}

void *ledger_map(struct ledger *ledger, uint64_t bytes, sl_error *error)
{
    if (!ledger_charge(ledger, ledger_cost(bytes), error))
        return NULL;
    void *memory = os_map(bytes);
    if (!memory) {
        ledger_credit(ledger, ledger_cost(bytes));
        error_set(error, SL_ERROR_MEMORY, OUT_OF_MEMORY);
    }
    return memory;
}

void ledger_unmap(struct ledger *ledger, void *memory, uint64_t bytes)
{
    if (!memory)
        return;
    os_unmap(memory, bytes);
    ledger_credit(ledger, ledger_cost(bytes));
}

struct phrase size_text(uint64_t bytes)
{
    if (bytes >= GIB)
        return phrase("%.10gG", (double)divide_up(divide_up(bytes, KIB) * 100, GIB / KIB) / 100);
    return bytes >= MIB ? phrase("%" PRIu64 "M", divide_up(bytes, MIB))
                        : phrase("%" PRIu64 "K", divide_up(bytes, KIB));
}

struct phrase size_format(uint64_t bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB"};
    double value = (double)bytes;
    size_t power = 0;
    for (; value >= 1024 && power + 1 < COUNT_OF(units); power++)
        value /= 1024;
    return phrase("%.*f %s", power ? 1 : 0, value, units[power]);
}

uint64_t budget_within_limit(uint64_t asked, const sl_observer *observer)
{
    uint64_t limit = os_process_memory().limit;
    if (asked <= limit)
        return asked;
    observer_notice(
        observer,
        "a budget of %s is more than the %s that this process can have, so it is lowered to what is free",
        size_text(asked).text, size_text(limit).text);
    return 0;
}
