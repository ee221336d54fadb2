bevatron_layer(nn USES autograd comm params)
