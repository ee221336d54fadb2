bevatron_layer(ops USES tensor)
