/* Calls each function that is named, and checks that it says that it is not implemented. */
#include "support.h"

int main(int count, char** names) {
  for (int index = 1; index < count; index++) {
    typedef ncclResult_t Function(void);
    Function* function = (Function*)dlsym(RTLD_DEFAULT, names[index]);
    CHECK(function);
    ncclGroupStart();
    FAILS(function(), ncclInvalidUsage, names[index]);
    CHECK(strstr(ncclGetLastError(NULL), "does not implement"));
  }
}
