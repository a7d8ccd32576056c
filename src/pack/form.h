#include "pack/metadata.h"
