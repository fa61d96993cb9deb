// Every kernel that the library has, and whether it has been launched.
#pragma once

#include <typeinfo>

namespace emulator {

// Gives the kernel's flag. Families that share a pass have a copy each, and the copies share it.
bool& enter_kernel(const std::type_info& body);

// Initialised when the library is loaded, for each Body that is launched anywhere in the source.
template <class Body>
inline bool& was_launched = enter_kernel(typeid(Body));

}  // namespace emulator
