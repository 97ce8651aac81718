"""The toolkit's runtime calls."""

from anypu._integration.substitutes import absent

memcpy = absent("acl.rt.memcpy", "it needs the vendor's toolkit.")
