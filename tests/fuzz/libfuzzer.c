/* Gives libFuzzer the target that SLUICE_FUZZ names. */
#include "fuzz.h"

#include <stdlib.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const char *bytes, size_t size);
size_t LLVMFuzzerCustomMutator(char *bytes, size_t size, size_t capacity, unsigned seed);
size_t LLVMFuzzerMutate(char *bytes, size_t size, size_t capacity);

int LLVMFuzzerTestOneInput(const char *bytes, size_t size)
{
    const char *name = getenv("SLUICE_FUZZ");
    const struct target *target = targets;
    while (name && target->name && strcmp(target->name, name) != 0)
        target++;
    REQUIRE(name && target->name);
    target->run((struct text_span){bytes, bytes + size});
    return 0;
}

size_t LLVMFuzzerCustomMutator(char *bytes, size_t size, size_t capacity, unsigned seed)
{
    return seed % 2 ? mutate(bytes, size, capacity, seed) : LLVMFuzzerMutate(bytes, size, capacity);
}
