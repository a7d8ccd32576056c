#include "format/catalog.h"
