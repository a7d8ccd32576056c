/* Makes the Nth of the library's calls of one kind go wrong, on whichever thread it is. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum fault {
    FAULT_NONE,
    FAULT_MEMORY, /* ENOMEM: the heap, mappings, threads, JSON values */
    FAULT_OPEN,   /* EMFILE */
    FAULT_READ,   /* EIO, with rubbish in the buffer */
    FAULT_WRITE,  /* ENOSPC: writing, syncing, renaming */
    FAULT_SHORT,  /* half of a read or a write */
    FAULT_SIGNAL, /* EINTR in a read or a write */
    FAULT_KILL,   /* SIGKILL, half way through a write */
    FAULTS
};

/* Makes the `nth` call from now fail, counting from one, and unless `period` is zero every `period` calls
 * after. */
void fault_arm(enum fault fault, uint64_t nth, uint64_t period);

/* Disarms the fault if it has struck, and returns whether it had. */
bool fault_heal(void);

/* The calls that a fault of this kind could have struck since the last fault_arm. */
uint64_t fault_calls(enum fault fault);

/* Bytes that the library has mapped and not unmapped, which a sanitizer does not follow. */
int64_t mapped_bytes(void);
